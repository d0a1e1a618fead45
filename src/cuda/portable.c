// The family of kernels for every card from sm_80 on: what each takes, what it costs, and its launch.
// Between them they take every valid descriptor.
#include <math.h>

#include "core/error.h"
#include "core/formats.h"
#include "cuda/driver.h"
#include "cuda/family.h"
#include "cuda/kernels/portable/params.h"

#define SMM_KERNEL(name, source, kind, tile_m) extern smm_cuda_image smm_image_##name;
#include "cuda/portable.def"
#undef SMM_KERNEL
extern smm_cuda_image smm_image_portable_reduce;
extern smm_cuda_image smm_image_portable_widen;

typedef struct portable_kernel {
    smm_cuda_image *image;
    smm_portable_kind kind;
    int32_t tile_m;
} portable_kernel;

static const portable_kernel kernels[] = {
#define SMM_KERNEL(name, source, kind, tile_m) {&smm_image_##name, SMM_PORTABLE_##kind, tile_m},
#include "cuda/portable.def"
#undef SMM_KERNEL
};

enum {
    KERNEL_COUNT = sizeof kernels / sizeof kernels[0],
    TILE_N = SMM_PORTABLE_TILE_N,
    SCALE_STEP = 128,  // The pipelined kernels apply f32 scales once in this much of K.
    CHUNK_BYTES = 16,
    EXPANDED_RUN = 64,
    LONGEST_PIPELINED_K = 1 << 28,  // Keeps byte offsets along a row within 31 bits.
    MOST_SPLITS = 8,
    MOST_PARTIAL_BYTES = 64 << 20,
    MOST_WIDENED_BYTES = 1 << 30,
    BAND_ROWS = 1024,
};

static void kernel_query(int32_t index, smm_kernel_info *info) {
    const portable_kernel *kernel = &kernels[index];
    info->name = kernel->image->name;
    info->tile_m = kernel->tile_m;
    info->tile_n = TILE_N;
    info->tile_k = smm_portable_geometry_of(kernel->kind, kernel->tile_m).step_k;
}

// ---- What each kind of kernel takes ----

static bool is_fp8(const smm_operand *operand) {
    return smm_type_bits(smm_multiplied_type(operand)) == 8;
}

static bool has_step_scales(const smm_gemm_desc *desc, const smm_operand *operand) {
    const smm_scales *scales = &operand->scales;
    return scales->type == SMM_TYPE_NONE ||
           (scales->type == SMM_TYPE_F32 && (scales->block_k == SCALE_STEP || scales->block_k >= desc->k));
}

// Whether the one-byte scales of a row lie in runs of four along K that can be copied as aligned words.
static bool has_word_scales(const smm_gemm_desc *desc, const smm_operand *operand) {
    const smm_scales *scales = &operand->scales;
    const bool in_runs = scales->layout == SMM_SCALES_STRIDED ? scales->k_stride == 1 || scales->block_k >= desc->k
                                                              : scales->group_stride % 4 == 0;
    return smm_type_bits(scales->type) == 8 && (scales->block_k == 16 || scales->block_k == 32) && in_runs &&
           operand->scales_alignment >= 4;
}

// Whether SMM_PREPASS_EXPAND loses nothing of A and leaves it without scales.
static bool expands_exactly(const smm_operand *a) {
    return a->cast_type == SMM_TYPE_NONE &&
           (a->scales.type == SMM_TYPE_NONE || (smm_type_bits(a->scales.type) == 8 && smm_type_bits(a->type) <= 8));
}

// Whether a tile's rows of B are neighbours and share their scales.
static bool suits_strips(const smm_gemm_desc *desc) {
    const smm_scales *scales = &desc->b.scales;
    return desc->b.row_order == SMM_ROWS_IN_ORDER && desc->activation != SMM_ACTIVATION_SWIGLU &&
           scales->block_rows % TILE_N == 0 && (uint64_t)(scales->k_stride | desc->a.scales.k_stride) <= UINT32_MAX;
}

static int64_t widened_row_bytes(const smm_gemm_desc *desc) {
    return 2 * smm_round_up(desc->k, SCALE_STEP);
}

static double widened_bytes(smm_portable_kind kind, const smm_gemm_desc *desc) {
    const double rows = (double)desc->m * (smm_a_has_group_axis(desc->grouping) ? (double)desc->groups : 1);
    return kind == SMM_PORTABLE_FP8_WIDENED ? rows * (double)widened_row_bytes(desc) : 0;
}

static bool takes(smm_portable_kind kind, const smm_gemm_desc *desc) {
    const smm_operand *a = &desc->a;
    const smm_operand *b = &desc->b;
    const bool along_k = smm_groups_along_k(desc->grouping);
    if (kind == SMM_PORTABLE_GENERAL) {
        return true;
    }
    if (desc->k > LONGEST_PIPELINED_K || (along_k && desc->group_alignment % SCALE_STEP != 0)) {
        return false;
    }
    switch (kind) {
        case SMM_PORTABLE_FP8:
            return is_fp8(a) && is_fp8(b) && has_step_scales(desc, a) && has_step_scales(desc, b);
        case SMM_PORTABLE_FP8_STRIPS:
            return takes(SMM_PORTABLE_FP8, desc) && suits_strips(desc);
        case SMM_PORTABLE_FP8_WIDENED:
            // The widening knows nothing of counts, so it would read the rows that a mask hides.
            return takes(SMM_PORTABLE_FP8_STRIPS, desc) && !along_k && desc->grouping != SMM_GROUPING_MASKED &&
                   widened_bytes(kind, desc) <= MOST_WIDENED_BYTES;
        case SMM_PORTABLE_16_BIT:
            return smm_multiplied_type(a) == smm_multiplied_type(b) && smm_type_bits(smm_multiplied_type(a)) == 16 &&
                   a->scales.type == SMM_TYPE_NONE && b->scales.type == SMM_TYPE_NONE;
        case SMM_PORTABLE_DECODE_FP4:
            return !along_k && expands_exactly(a) && smm_multiplied_type(b) == SMM_TYPE_E2M1 &&
                   has_word_scales(desc, b);
        default:
            return !along_k && expands_exactly(a) && is_fp8(b) &&
                   (b->scales.type == SMM_TYPE_E8M0 ? has_word_scales(desc, b) : has_step_scales(desc, b));
    }
}

static smm_prepass_kind prepass_of(smm_portable_kind kind, const smm_gemm_desc *desc, const smm_operand *operand) {
    if (operand->cast_type != SMM_TYPE_NONE) {
        return SMM_PREPASS_CAST;
    }
    if (kind == SMM_PORTABLE_GENERAL) {
        return SMM_PREPASS_NONE;
    }
    if (operand == &desc->a && (kind == SMM_PORTABLE_DECODE_FP4 || kind == SMM_PORTABLE_DECODE_FP8)) {
        return SMM_PREPASS_EXPAND;
    }
    const int64_t row_bytes = smm_type_bytes(operand->type, operand->row_stride);
    const int64_t starts = operand->alignment | row_bytes | smm_type_bytes(operand->type, operand->group_stride);
    const bool copyable = operand->k_stride == 1 && starts % CHUNK_BYTES == 0 && row_bytes <= UINT32_MAX;
    return copyable ? SMM_PREPASS_NONE : SMM_PREPASS_REALIGN;
}

// ---- The choice ----

static int64_t column_tiles_of(const smm_gemm_desc *desc) {
    return smm_ceil_div(desc->n, TILE_N);
}

static double partial_bytes(const smm_gemm_desc *desc, int32_t splits) {
    const double sums = (double)desc->groups * (double)desc->m * (double)(column_tiles_of(desc) * TILE_N);
    return splits == 1 ? 0 : sums * splits * sizeof(float);
}

static bool may_split(const smm_gemm_desc *desc, int32_t splits) {
    const bool whole_rows = smm_grouping_is_static(desc->grouping);
    return splits == 1 || (whole_rows && !desc->batch_invariant && partial_bytes(desc, splits) <= MOST_PARTIAL_BYTES);
}

// Under an SM limit, only one block to an SM is sure to keep to it.
static int32_t residents_of(const smm_gemm_desc *desc, const smm_device *device,
                            const smm_portable_geometry *geometry) {
    const int64_t by_memory = (device->shared_memory_bytes + SMM_RESERVED_SHARED_BYTES) /
                              (geometry->shared_bytes + SMM_RESERVED_SHARED_BYTES);
    return desc->sm_limit != 0 ? 1 : (int32_t)smm_max(smm_min(by_memory, geometry->blocks_by_registers), 1);
}

static double likely_tiles(const smm_gemm_desc *desc, int32_t tile_m) {
    return (double)desc->groups * (double)smm_ceil_div(smm_likely_rows(desc), tile_m) * (double)column_tiles_of(desc);
}

// A rough time in SM clocks, good only for ranking. A step is bound by an SM's throughput, or, where too few warps
// share the SM, by latency.
static double estimate_clocks(const portable_kernel *kernel, const smm_gemm_desc *desc, const smm_device *device,
                              int32_t splits) {
    static const double decode_clocks[] = {
        [SMM_PORTABLE_FP8] = 250,     [SMM_PORTABLE_FP8_STRIPS] = 190, [SMM_PORTABLE_FP8_WIDENED] = 260,
        [SMM_PORTABLE_16_BIT] = 0,    [SMM_PORTABLE_DECODE_FP4] = 450, [SMM_PORTABLE_DECODE_FP8] = 600,
        [SMM_PORTABLE_GENERAL] = 3000};
    const bool strips = smm_portable_has_strips(kernel->kind);
    const double flops_per_clock = kernel->kind == SMM_PORTABLE_FP8_WIDENED ? 2050 : strips ? 1970 : 1600;
    const double copied_bytes_per_clock = 24;
    const double memory_latency = 1200;
    const double launch_clocks = 5000;
    const double reduced_bytes_per_clock = 6;
    const double widened_bytes_per_clock = 8;
    const smm_portable_geometry geometry = smm_portable_geometry_of(kernel->kind, kernel->tile_m);
    const int32_t processors = smm_usable_sms(desc, device);

    const double multiplying = 2.0 * kernel->tile_m * TILE_N * geometry.step_k / flops_per_clock;
    const double computing = multiplying + decode_clocks[kernel->kind];
    const double step = fmax(computing, geometry.stage_bytes / copied_bytes_per_clock);
    const double lone_factor = geometry.threads > TILE_N ? 1 : strips ? 1.15 : 1.3;
    const double lone_step = fmax(computing * lone_factor, memory_latency / fmax(geometry.stages - 1, 1));
    const int64_t k = smm_groups_along_k(desc->grouping) ? desc->k / smm_max(desc->groups, 1) : desc->k;
    const double steps = (double)smm_ceil_div(smm_ceil_div(k, geometry.step_k), splits);
    const double shares = likely_tiles(desc, kernel->tile_m) * splits;
    const double storing = (strips ? 8.0 : 12.0) * kernel->tile_m;
    const double rounds = smm_rounds(shares, processors * residents_of(desc, device, &geometry));
    // Blocks of strips take an SM's shares in pairs, and one that is left over runs at the pace of a lone block.
    const int64_t most = (int64_t)smm_rounds(shares, processors);
    const double turns = strips ? (double)most + (double)(most % 2) * (lone_factor - 1)
                                : rounds * smm_rounds(ceil(shares / rounds), processors);
    const double by_throughput = turns * (steps * step + storing);
    const double by_latency = rounds * (steps * lone_step + storing + memory_latency);
    const double reducing =
        splits == 1 ? 0 : launch_clocks + partial_bytes(desc, splits) / (reduced_bytes_per_clock * processors);
    const double widened = widened_bytes(kernel->kind, desc);
    const double widening = widened == 0 ? 0 : launch_clocks + widened / (widened_bytes_per_clock * processors);
    // The two bounds never overlap perfectly.
    return fmax(by_throughput, by_latency) + 0.1 * (by_throughput + by_latency) + reducing + widening;
}

// The widened A follows the schedule or the partial sums, whose sizes keep it aligned.
static size_t widened_offset(const smm_gemm_desc *desc, int32_t splits) {
    return smm_schedule_workspace_bytes(desc) + (size_t)partial_bytes(desc, splits);
}

static void fill_choice(const smm_gemm_desc *desc, const smm_device *device, smm_cuda_choice *choice) {
    const portable_kernel *kernel = &kernels[choice->kernel];
    const smm_portable_geometry geometry = smm_portable_geometry_of(kernel->kind, kernel->tile_m);
    const int32_t splits = choice->settings[SMM_SETTING_SPLIT];
    const int64_t slots = (int64_t)smm_usable_sms(desc, device) * residents_of(desc, device, &geometry);
    const int64_t tiles = smm_min(smm_most_tiles(desc, kernel->tile_m, column_tiles_of(desc)), slots);
    smm_prepasses_plan(desc, prepass_of(kernel->kind, desc, &desc->a), prepass_of(kernel->kind, desc, &desc->b),
                       &choice->prepasses);
    choice->blocks = (int32_t)smm_max(smm_min(tiles * splits, slots), 1);
    const size_t widened = (size_t)widened_bytes(kernel->kind, desc);
    choice->workspace_bytes = widened_offset(desc, splits) + widened;
    choice->launches = 1 + (splits > 1) + (widened > 0);
}

// The first of the kinds that add their sums in this one's order.
static smm_portable_kind order_of(smm_portable_kind kind) {
    return smm_portable_has_strips(kind) ? SMM_PORTABLE_FP8 : kind;
}

static bool choose(const smm_gemm_desc *desc, const smm_device *device, const smm_forcing *forcing,
                   smm_cuda_choice *choice) {
    const portable_kernel *best = NULL;
    double least = INFINITY;
    for (int32_t i = 0; i < KERNEL_COUNT && smm_forcing_sets_only(forcing, SMM_SETTING_SPLIT); i++) {
        const portable_kernel *kernel = &kernels[i];
        // The first order of sums that fits is kept whatever the shape.
        if ((best != NULL && order_of(kernel->kind) != order_of(best->kind)) ||
            !smm_forcing_allows_kernel(forcing, kernel->image->name) || !takes(kernel->kind, desc) ||
            smm_most_tiles(desc, kernel->tile_m, column_tiles_of(desc)) > INT32_MAX) {
            continue;
        }
        for (int32_t splits = 1; splits <= MOST_SPLITS; splits++) {
            const bool allowed = may_split(desc, splits) && smm_forcing_allows(forcing, SMM_SETTING_SPLIT, splits);
            const double clocks = allowed ? estimate_clocks(kernel, desc, device, splits) : INFINITY;
            if (clocks < least) {
                least = clocks;
                best = kernel;
                choice->kernel = i;
                choice->settings[SMM_SETTING_SPLIT] = splits;
            }
        }
    }
    if (best != NULL) {
        fill_choice(desc, device, choice);
    }
    return best != NULL;
}

// ---- The launch ----

static smm_portable_operand operand_params(const smm_operand *operand, const smm_operand_args *args, int64_t rows,
                                           int64_t k) {
    return (smm_portable_operand){.data = args->data,
                                  .scales = args->scales,
                                  .layout = *operand,
                                  .rows = (int32_t)rows,
                                  .k_blocks = (int32_t)smm_ceil_div(k, operand->scales.block_k)};
}

static bool shares_b_scale(const smm_gemm_desc *desc) {
    return desc->a.type == SMM_TYPE_E4M3 && desc->b.type == SMM_TYPE_E4M3 && desc->b.scales.block_rows % 32 == 0 &&
           desc->activation != SMM_ACTIVATION_SWIGLU;
}

static smm_status queue_reduction(const smm_gemm_desc *desc, const smm_portable_params *params,
                                  const smm_device *device, void *stream) {
    const int64_t sums_per_block = (int64_t)SMM_PORTABLE_REDUCE_THREADS * 8;
    const int64_t needed = smm_ceil_div(desc->groups * desc->m * column_tiles_of(desc) * TILE_N, sums_per_block);
    const smm_cuda_launch launch = {
        .image = &smm_image_portable_reduce,
        .blocks = (uint32_t)(desc->sm_limit != 0 ? smm_min(needed, desc->sm_limit) : needed),
        .threads = SMM_PORTABLE_REDUCE_THREADS,
        .params = params};
    return smm_cuda_run(device, &launch, stream);
}

// Queues the widening of A into `target`, and points `a` at the result.
static smm_status queue_widening(const smm_gemm_desc *desc, void *target, const smm_device *device, void *stream,
                                 smm_portable_operand *a) {
    const smm_portable_widening params = {
        .source = a->data,
        .target = target,
        .row_stride = a->layout.row_stride,
        .group_stride = a->layout.group_stride,
        .type = a->layout.type,
        .k = (int32_t)desc->k,
        .rows = (uint32_t)desc->m,
        .row_vectors = (uint32_t)(widened_row_bytes(desc) / CHUNK_BYTES),
        .vectors = (uint32_t)(widened_bytes(SMM_PORTABLE_FP8_WIDENED, desc) / CHUNK_BYTES)};
    const int64_t needed = smm_ceil_div(params.vectors, (int64_t)SMM_PORTABLE_WIDEN_THREADS * SMM_PORTABLE_WIDEN_BATCH);
    const smm_cuda_launch launch = {
        .image = &smm_image_portable_widen,
        .blocks = (uint32_t)(desc->sm_limit != 0 ? smm_min(needed, desc->sm_limit) : needed),
        .threads = SMM_PORTABLE_WIDEN_THREADS,
        .params = &params};
    a->data = target;
    a->layout.type = SMM_TYPE_F16;
    a->layout.row_stride = widened_row_bytes(desc) / 2;
    a->layout.group_stride = smm_a_has_group_axis(desc->grouping) ? desc->m * a->layout.row_stride : 0;
    return smm_cuda_run(device, &launch, stream);
}

static smm_status run(const smm_cuda_choice *choice, const smm_device *device, const smm_gemm_args *args,
                      void *stream) {
    const smm_gemm_desc *desc = &choice->prepasses.rewritten;
    const portable_kernel *kernel = &kernels[choice->kernel];
    const smm_portable_geometry geometry = smm_portable_geometry_of(kernel->kind, kernel->tile_m);
    smm_portable_params params = {
        .a = operand_params(&desc->a, &args->a, desc->m, desc->k),
        .b = operand_params(&desc->b, &args->b, desc->n, desc->k),
        .partials = args->workspace,  // A split product has no schedule in the workspace.
        .splits = choice->settings[SMM_SETTING_SPLIT],
        .shares_b_scale = shares_b_scale(desc),
        .a_has_remainders =
            choice->prepasses.a.kind == SMM_PREPASS_EXPAND && desc->a.row_stride > smm_round_up(desc->k, EXPANDED_RUN),
        .prefetches_b = desc->b_is_constant && choice->prepasses.b.kind == SMM_PREPASS_NONE,
    };
    SMM_TRY(smm_schedule_prepare(desc, args->counts, args->workspace, device, stream, &params.schedule));
    if (widened_bytes(kernel->kind, desc) > 0) {
        char *target = (char *)args->workspace + widened_offset(desc, params.splits);
        SMM_TRY(queue_widening(desc, target, device, stream, &params.a));
    }
    params.schedule.column_tiles = (int32_t)column_tiles_of(desc);
    params.schedule.band = BAND_ROWS / kernel->tile_m;
    smm_epilogue_prepare(desc, args, &params.epilogue);
    const smm_cuda_launch launch = {.image = kernel->image,
                                    .blocks = (uint32_t)choice->blocks,
                                    .threads = (uint32_t)geometry.threads,
                                    .shared_bytes = (uint32_t)geometry.shared_bytes,
                                    .params = &params};
    SMM_TRY(smm_cuda_run(device, &launch, stream));
    return params.splits == 1 ? SMM_OK : queue_reduction(desc, &params, device, stream);
}

const smm_cuda_family smm_portable_family = {
    .kernel_count = KERNEL_COUNT, .kernel_query = kernel_query, .choose = choose, .run = run};
