#include "cuda/sweep.h"

#include "cuda/convert_job.h"
#include "cuda/driver.h"
#include "cuda/kernels/convert/sweep.h"

enum {
    WARP = 32,
    // Small blocks spread a small operand over many SMs, and leave room for the next kernel beside them.
    BLOCK_WARPS = 4,
    // A task takes several rows, which share its set-up, once there are this many warps for each SM.
    BUSY_WARPS = 64,
    BUSY_FOLD_WARPS = 32,
    MOST_STEPS = 4,
    // A task that a mask leaves empty still waits for its count, so those are made fewer.
    MOST_MASKED_STEPS = 32,
    // Shorter rows would leave most of a warp idle.
    LEAST_ROW_BYTES = 256,
    // With these, tasks and bytes along a row are counted in 31 bits.
    MOST_K = 1 << 29,
    MOST_TASKS = 1 << 30,
};

typedef struct sweep_kernel {
    smm_cuda_image *image;
    smm_conversion_kind kind;
    smm_type source_type;
    smm_type scale_type;
    smm_type result_type;
    bool needs_alignment;
} sweep_kernel;

extern smm_cuda_image smm_image_sweep_retile;
#define SMM_SWEEP(name, ...) extern smm_cuda_image smm_image_##name;
#include "cuda/sweeps.def"
#undef SMM_SWEEP

#define SMM_SWEEP(name, file, kind, source, scales, result, aligned) \
    {&smm_image_##name, SMM_CONVERSION_##kind, SMM_TYPE_##source, SMM_TYPE_##scales, SMM_TYPE_##result, aligned},
static const sweep_kernel kernels[] = {
#include "cuda/sweeps.def"
};
#undef SMM_SWEEP

// ---- The choice ----

static bool is_transposed(const smm_conversion *conversion) {
    return conversion->kind == SMM_CONVERSION_QUANTIZE && conversion->from.layout.k_stride != 1;
}

// K, and the padding that is zeroed.
static int64_t written_k(const smm_conversion *conversion) {
    if (conversion->kind == SMM_CONVERSION_EXPAND) {
        return smm_round_up(conversion->k, SMM_EXPAND_RUN);
    }
    return conversion->owns_padding ? conversion->to.layout.row_stride : conversion->k;
}

static bool is_in_vectors(const smm_conversion *conversion, const smm_side *side) {
    const int64_t elements = conversion->kind == SMM_CONVERSION_FOLD ? SMM_FOLD_CHUNK : SMM_SWEEP_PIECE;
    return side->layout.k_stride == 1 && conversion->k % elements == 0 &&
           smm_rows_are_aligned(conversion, side, side->layout.row_stride, smm_type_bytes(side->layout.type, elements));
}

static bool has_long_rows(const smm_conversion *conversion) {
    return conversion->from.layout.k_stride == 1 &&
           smm_type_bytes(conversion->to.layout.type, written_k(conversion)) >= LEAST_ROW_BYTES;
}

static bool can_decode(const smm_conversion *conversion) {
    const smm_scales *scales = &conversion->from.layout.scales;
    return scales->type == SMM_TYPE_NONE ||
           (scales->block_rows == 1 && (scales->block_k == 16 || scales->block_k == 32));
}

static bool can_cast(const smm_conversion *conversion) {
    const smm_side *from = &conversion->from;
    const smm_operand *to = &conversion->to.layout;
    const bool can_transpose = from->layout.row_stride == 1 && conversion->rows % SMM_PATCH == 0 &&
                               conversion->grouping != SMM_GROUPING_MASKED &&
                               smm_rows_are_aligned(conversion, from, from->layout.k_stride, 16);
    const smm_reduction reduction = smm_choose_reduction(conversion);
    return conversion->owns_padding && conversion->row_blocks == 1 && conversion->k_blocks == 1 &&
           smm_type_bits(to->scales.type) != 8 && to->global_scale == SMM_GLOBAL_SCALE_NONE &&
           (reduction == SMM_REDUCTION_NONE || reduction == SMM_REDUCTION_SLOTS) &&
           (has_long_rows(conversion) || can_transpose);
}

static bool has_common_layout(const smm_conversion *conversion) {
    switch (conversion->kind) {
        case SMM_CONVERSION_COPY:
            return conversion->owns_padding && has_long_rows(conversion) &&
                   (conversion->from.layout.type != SMM_TYPE_E2M1 || conversion->k % 2 == 0);
        case SMM_CONVERSION_QUANTIZE:
            return can_cast(conversion);
        case SMM_CONVERSION_DEQUANTIZE:
            return can_decode(conversion) && has_long_rows(conversion) &&
                   smm_type_bits(conversion->to.layout.type) == 16 && is_in_vectors(conversion, &conversion->to);
        default:
            return can_decode(conversion) && has_long_rows(conversion);
    }
}

static bool has_fitting_size(const smm_conversion *conversion) {
    const int64_t rows = (int64_t)conversion->groups * conversion->rows;
    return rows > 0 && rows < MOST_TASKS && conversion->k > 0 && conversion->k <= MOST_K &&
           rows * smm_ceil_div(conversion->k, SMM_PATCH_LINE) < MOST_TASKS;
}

static bool fits(const sweep_kernel *kernel, const smm_conversion *conversion) {
    const smm_operand *from = &conversion->from.layout;
    return kernel->kind == conversion->kind &&
           (kernel->source_type == SMM_TYPE_NONE ||
            (kernel->source_type == from->type &&
             (kernel->kind == SMM_CONVERSION_QUANTIZE || kernel->scale_type == from->scales.type))) &&
           (kernel->result_type == SMM_TYPE_NONE || kernel->result_type == conversion->to.layout.type) &&
           (!kernel->needs_alignment || is_in_vectors(conversion, &conversion->from));
}

static const sweep_kernel *find_kernel(const smm_conversion *conversion) {
    if (!has_fitting_size(conversion) ||
        (conversion->kind != SMM_CONVERSION_FOLD && !(smm_is_plain(conversion) && has_common_layout(conversion)))) {
        return NULL;
    }
    for (size_t i = 0; i < sizeof kernels / sizeof kernels[0]; i++) {
        if (fits(&kernels[i], conversion)) {
            return &kernels[i];
        }
    }
    return NULL;
}

bool smm_sweep_takes(const smm_conversion *conversion) {
    return find_kernel(conversion) != NULL;
}

bool smm_sweeps_share_launch(const smm_conversion *first, const smm_conversion *second) {
    const sweep_kernel *kernel = first->kind == second->kind ? find_kernel(first) : NULL;
    return kernel != NULL && kernel == find_kernel(second) &&
           (kernel->kind == SMM_CONVERSION_COPY || kernel->kind == SMM_CONVERSION_QUANTIZE);
}

// ---- The parameters ----

static smm_sweep_side side_of(const smm_side *side) {
    return (smm_sweep_side){.data = side->data,
                            .group = smm_type_bytes(side->layout.type, side->layout.group_stride),
                            .row = smm_type_bytes(side->layout.type, side->layout.row_stride)};
}

// `stride` is in elements, from one of a thread's pieces to the next.
static smm_sweep_scales scales_of(const smm_conversion *conversion, int64_t stride) {
    const smm_scales *scales = &conversion->from.layout.scales;
    return (smm_sweep_scales){.codes = conversion->from.scales,
                              .group = scales->group_stride,
                              .piece = smm_scale_offset(scales, conversion->k_blocks, 0, stride / scales->block_k),
                              .map = smm_scale_map_of(scales, conversion->k_blocks),
                              .block_shift = (uint32_t)__builtin_ctzll((uint64_t)scales->block_k)};
}

// Cuts rows into tasks that take `height` at once. `busy_tasks` fill the GPU.
static void cut_into_tasks(int64_t spans, int64_t height, int64_t busy_tasks, smm_sweep *sweep) {
    const int64_t across = spans * sweep->groups.value;
    const int64_t bands = smm_ceil_div(sweep->rows, height);
    const int64_t most_steps = sweep->mask ? MOST_MASKED_STEPS : MOST_STEPS;
    const int64_t first_bands = smm_ceil_div(bands, smm_min(smm_ceil_div(bands * across, busy_tasks), most_steps));
    sweep->spans = smm_divisor_of(spans);
    sweep->tasks = (uint32_t)(first_bands * across);
    sweep->row_step = (uint32_t)(first_bands * height);
    // The stride of a single row may be of any size, so these products wrap.
    sweep->source.step = (int64_t)((uint64_t)sweep->source.row * sweep->row_step);
    sweep->target.step = (int64_t)((uint64_t)sweep->target.row * sweep->row_step);
}

static void describe_decoding(const smm_conversion *conversion, smm_sweep *sweep) {
    const smm_side *from = &conversion->from;
    sweep->decode.scales = scales_of(conversion, (int64_t)WARP * SMM_SWEEP_PIECE);
    sweep->decode.global_scale = from->global_scale;
    sweep->decode.global_scale_stride = from->layout.global_scale_per_group;
    sweep->decode.global_scale_kind = from->layout.global_scale;
    sweep->decode.result_type = conversion->to.layout.type;
}

static void describe_cast(const smm_conversion *conversion, smm_sweep *sweep) {
    const smm_side *to = &conversion->to;
    const bool is_given = conversion->scaling.rule == SMM_SCALE_GIVEN;
    const uint32_t *given = to->layout.scales.type == SMM_TYPE_NONE ? NULL : to->scales;
    sweep->cast.transposes = is_transposed(conversion);
    sweep->cast.scaling = conversion->scaling;
    sweep->cast.scale_source = is_given ? given : conversion->workspace;
    sweep->cast.scale_source_stride = is_given ? to->layout.scales.group_stride : 1;
    sweep->cast.found_scales = to->scales;
    sweep->cast.found_scales_stride = to->layout.scales.group_stride;
}

// Returns the warps of a block.
static int64_t describe_fold(const smm_conversion *conversion, int64_t sms, smm_sweep *sweep) {
    const smm_scales *scales = &conversion->from.layout.scales;
    const int64_t most_warps = SMM_SWEEP_WIDE_THREADS / WARP;
    const int64_t row_warps = smm_min(smm_ceil_div(conversion->k, SMM_FOLD_SPAN), most_warps);
    const int64_t height = smm_max(1, (conversion->sm_limit ? most_warps : BLOCK_WARPS) / row_warps);
    sweep->fold.scales = scales_of(conversion, (int64_t)WARP * SMM_FOLD_CHUNK);
    sweep->fold.block_rows = smm_divisor_of(scales->block_rows);
    sweep->fold.offsets = scales->layout == SMM_SCALES_TILED_128X4_PER_GROUP ? conversion->counts : NULL;
    sweep->fold.offset_groups = (uint32_t)conversion->counted_groups;
    sweep->fold.row_warps = smm_divisor_of(row_warps);
    sweep->fold.block_height = (uint32_t)height;
    sweep->fold.row_scales = conversion->to.scales;
    cut_into_tasks(1, height, sms * smm_max(1, BUSY_FOLD_WARPS / (height * row_warps)), sweep);
    return height * row_warps;
}

static int64_t block_warps(const smm_conversion *conversion) {
    const bool is_wide = conversion->kind == SMM_CONVERSION_QUANTIZE;
    return conversion->sm_limit ? (is_wide ? SMM_SWEEP_WIDE_THREADS : SMM_SWEEP_MAX_THREADS) / WARP : BLOCK_WARPS;
}

// Returns the warps of a block.
static int64_t describe(const smm_conversion *conversion, int64_t sms, smm_sweep *sweep) {
    const smm_type type = conversion->from.layout.type;
    const bool counts_bytes = conversion->kind == SMM_CONVERSION_COPY;
    *sweep = (smm_sweep){
        .groups = smm_divisor_of(conversion->groups),
        .rows = (uint32_t)conversion->rows,
        .k = (uint32_t)(counts_bytes ? smm_type_bytes(type, conversion->k) : conversion->k),
        .written_k = (uint32_t)(counts_bytes ? smm_type_bytes(type, written_k(conversion)) : written_k(conversion)),
        .mask = conversion->grouping == SMM_GROUPING_MASKED ? conversion->counts : NULL,
        .source = side_of(&conversion->from),
        .target = side_of(&conversion->to),
        .k_stride = smm_type_bytes(type, conversion->from.layout.k_stride),
        .source_end = smm_source_end(conversion),
    };
    if (conversion->kind == SMM_CONVERSION_FOLD) {
        return describe_fold(conversion, sms, sweep);
    }
    if (conversion->kind == SMM_CONVERSION_QUANTIZE) {
        describe_cast(conversion, sweep);
    } else if (conversion->kind != SMM_CONVERSION_COPY) {
        describe_decoding(conversion, sweep);
    }
    if (is_transposed(conversion)) {
        sweep->spans = smm_divisor_of(smm_ceil_div(sweep->rows, SMM_PATCH_ROWS));
        sweep->tasks =
            sweep->spans.value * sweep->groups.value * (sweep->written_k / SMM_PATCH_LINE) * SMM_PATCH_LINE_TASKS;
    } else {
        const int64_t spans = smm_ceil_div(sweep->written_k, counts_bytes ? SMM_REALIGN_SPAN_BYTES : SMM_SWEEP_SPAN);
        cut_into_tasks(spans, 1, sms * BUSY_WARPS, sweep);
    }
    return block_warps(conversion);
}

static smm_status launch_sweep(smm_cuda_image *image, int64_t blocks, int64_t warps, int32_t sm_limit,
                               const smm_sweep_pair *pair, const smm_device *device, void *stream) {
    const smm_cuda_launch launch = {.image = image,
                                    .blocks = (uint32_t)(sm_limit ? smm_min(blocks, sm_limit) : blocks),
                                    .threads = (uint32_t)(warps * WARP),
                                    .params = pair};
    return smm_cuda_run(device, &launch, stream);
}

smm_status smm_queue_sweeps(const smm_conversion *const *conversions, int count, const smm_device *device,
                            void *stream) {
    const smm_conversion *first = conversions[0];
    smm_sweep_pair pair = {0};
    int64_t warps = 1;
    for (int i = 0; i < count; i++) {
        warps = describe(conversions[i], first->sm_limit ? first->sm_limit : device->processors, &pair.of[i]);
    }
    const int64_t tasks = (int64_t)pair.of[0].tasks + pair.of[1].tasks;
    const int64_t blocks = first->kind == SMM_CONVERSION_FOLD ? tasks : smm_ceil_div(tasks, warps);
    return launch_sweep(find_kernel(first)->image, blocks, warps, first->sm_limit, &pair, device, stream);
}

// ---- Scales alone ----

static bool has_scales_in(const smm_side *side, smm_scale_layout layout, uintptr_t alignment) {
    const smm_scales *scales = &side->layout.scales;
    return scales->layout == layout && side->layout.row_order == SMM_ROWS_IN_ORDER &&
           ((uintptr_t)side->scales | (uintptr_t)(scales->row_stride | scales->group_stride)) % alignment == 0;
}

static bool pairs_rows_with_tiles(const smm_side *plain, const smm_side *tiled) {
    return has_scales_in(plain, SMM_SCALES_STRIDED, 4) && plain->layout.scales.k_stride == 1 &&
           has_scales_in(tiled, SMM_SCALES_TILED_128X4, 16);
}

bool smm_sweep_retiles(const smm_conversion *conversion) {
    return has_fitting_size(conversion) && conversion->k_blocks % 4 == 0 &&
           (int64_t)conversion->groups * smm_round_up(conversion->rows, 128) * conversion->k_blocks < MOST_TASKS &&
           (pairs_rows_with_tiles(&conversion->from, &conversion->to) ||
            pairs_rows_with_tiles(&conversion->to, &conversion->from));
}

static smm_sweep_side scales_side_of(const smm_conversion *conversion, const smm_side *side) {
    const smm_scales *scales = &side->layout.scales;
    const int64_t rows = scales->layout == SMM_SCALES_STRIDED ? 1 : 128;
    return (smm_sweep_side){.data = side->scales,
                            .group = scales->group_stride,
                            .row = smm_scale_offset(scales, conversion->k_blocks, rows, 0)};
}

smm_status smm_queue_retiling(const smm_conversion *conversion, const smm_device *device, void *stream) {
    const int64_t spans = smm_ceil_div(conversion->k_blocks, SMM_RETILE_SPAN);
    const int64_t vectors = smm_round_up(conversion->rows, 128) / 4;
    const smm_sweep_pair pair = {
        .of[0] = {.tasks = (uint32_t)(spans * conversion->groups * vectors / SMM_RETILE_VECTORS),
                  .spans = smm_divisor_of(spans),
                  .groups = smm_divisor_of(conversion->groups),
                  .rows = (uint32_t)conversion->rows,
                  .k = (uint32_t)conversion->k_blocks,
                  .source = scales_side_of(conversion, &conversion->from),
                  .target = scales_side_of(conversion, &conversion->to),
                  .retile.makes_tiles = conversion->from.layout.scales.layout == SMM_SCALES_STRIDED}};
    const int64_t warps = block_warps(conversion);
    return launch_sweep(&smm_image_sweep_retile, smm_ceil_div(pair.of[0].tasks, warps), warps, conversion->sm_limit,
                        &pair, device, stream);
}
