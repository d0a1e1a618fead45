#include "cuda/convert/sweep.h"

#include "cuda/convert/device/sweep.h"
#include "cuda/convert/job.h"
#include "cuda/convert/sweep_choice.h"
#include "cuda/occupancy.h"

extern smm_cuda_image smm_image_sweep_retile;

enum {
    WARP = 32,
    // Small blocks spread a small operand over many SMs, and leave room for the next kernel beside them.
    BLOCK_WARPS = SMM_SWEEP_TURN,
    RETILE_WARPS = 8,  // Its tasks are so short that the rate at which blocks start would limit it.
    // A task takes several rows, which share its set-up, once there are this many warps for each SM.
    BUSY_WARPS = 64,
    BUSY_FOLD_WARPS = 16,
    MOST_STEPS = 2,
    // A task that a mask leaves empty still waits for its count, so those are made fewer.
    MOST_MASKED_STEPS = 32,
    // Of the blocks, for one SM. To spread them more thinly would keep the next kernel from setting up beside them.
    LEAST_SHARE = 4,
    MOST_SHARE = 16,
};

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

// Under an SM limit there is one block to an SM, so blocks grow with the work.
static int64_t block_warps(const smm_conversion *conversion, int64_t all_warps, int64_t most) {
    return conversion->sm_limit ? smm_min(smm_max(smm_ceil_div(all_warps, conversion->sm_limit), BLOCK_WARPS), most)
                                : BLOCK_WARPS;
}

static void describe_decoding(const smm_conversion *conversion, smm_sweep *sweep) {
    const smm_side *from = &conversion->from;
    sweep->decode.scales = scales_of(conversion, (int64_t)WARP * SMM_SWEEP_PIECE);
    sweep->decode.global_scale = from->global_scale;
    sweep->decode.global_scale_stride = from->layout.global_scale_per_group;
    sweep->decode.global_scale_kind = from->layout.global_scale;
    sweep->decode.result_type = conversion->to.layout.type;
    sweep->decode.interleaves = conversion->interleaves;
}

static void describe_cast(const smm_conversion *conversion, smm_sweep *sweep) {
    const smm_side *to = &conversion->to;
    const bool is_given = conversion->scaling.rule == SMM_SCALE_GIVEN;
    const uint32_t *given = to->layout.scales.type == SMM_TYPE_NONE ? NULL : to->scales;
    sweep->cast.transposes = smm_sweep_transposes(conversion);
    sweep->cast.scaling = conversion->scaling;
    sweep->cast.scale_source = is_given ? given : conversion->workspace;
    sweep->cast.scale_source_stride = is_given ? to->layout.scales.group_stride : 1;
    sweep->cast.found_scales = to->scales;
    sweep->cast.found_scales_stride = to->layout.scales.group_stride;
}

static void describe_quantizing(const smm_conversion *conversion, int64_t busy_tasks, smm_sweep *sweep) {
    const smm_scales *scales = &conversion->to.layout.scales;
    const int64_t held = (int64_t)smm_sweep_held_spans(conversion) * SMM_SWEEP_SPAN;
    cut_into_tasks(smm_ceil_div(sweep->written_k, held), 1, busy_tasks, sweep);
    sweep->quantize.scales = (smm_sweep_side){.data = conversion->to.scales,
                                              .group = 4 * scales->group_stride,
                                              .row = 4 * scales->row_stride,
                                              .step = 4 * scales->row_stride * sweep->row_step};
    sweep->quantize.scale_k_stride = 4 * scales->k_stride;
    sweep->quantize.rule = conversion->scaling.rule;
    sweep->quantize.amax_floor = conversion->scaling.amax_floor;
    sweep->quantize.has_whole_rows = conversion->k_blocks == 1;
}

static void describe_gated(const smm_conversion *conversion, int64_t busy_tasks, smm_sweep *sweep) {
    const smm_side *from = &conversion->from;
    const smm_side *to = &conversion->to;
    const smm_scale_map map = smm_scale_map_of(&to->layout.scales, conversion->k_blocks);
    sweep->gated.scales = to->scales;
    sweep->gated.scale_group = to->layout.scales.group_stride;
    sweep->gated.map = map;
    sweep->gated.padded_rows = (uint32_t)smm_round_up(conversion->rows, INT64_C(1) << map.row_shift);
    sweep->gated.padded_blocks = (uint32_t)smm_round_up(conversion->k_blocks, INT64_C(1) << map.k_shift);
    sweep->gated.global_scale = to->global_scale;
    sweep->gated.global_scale_stride = to->layout.global_scale_per_group;
    sweep->gated.global_scale_kind = to->layout.global_scale;
    sweep->gated.linear_offset = conversion->k * sweep->k_stride;
    sweep->gated.amax_floor = conversion->scaling.amax_floor;
    sweep->gated.reads_vectors =
        from->layout.k_stride == 1 && smm_rows_are_aligned(conversion, from, from->layout.row_stride, 16);
    // The padding gets tasks too, or the few warps of a short matrix would write all of it.
    sweep->rows = sweep->gated.padded_rows;
    cut_into_tasks(smm_ceil_div(sweep->k, SMM_SWEEP_SPAN), 1, busy_tasks, sweep);
    sweep->rows = (uint32_t)conversion->rows;
}

static void describe_fold(const smm_conversion *conversion, int64_t sms, smm_sweep *sweep) {
    const smm_scales *scales = &conversion->from.layout.scales;
    const int64_t most_warps = SMM_SWEEP_WIDE_THREADS / WARP;
    const int64_t row_warps = smm_min(smm_ceil_div(conversion->k, SMM_FOLD_SPAN), most_warps);
    const int64_t all_warps = row_warps * conversion->rows * conversion->groups;
    const int64_t height = smm_max(1, block_warps(conversion, all_warps, most_warps) / row_warps);
    sweep->fold.scales = scales_of(conversion, (int64_t)WARP * SMM_FOLD_CHUNK);
    sweep->fold.block_rows = smm_divisor_of(scales->block_rows);
    sweep->fold.offsets = scales->layout == SMM_SCALES_TILED_128X4_PER_GROUP ? conversion->counts : NULL;
    sweep->fold.offset_groups = (uint32_t)conversion->counted_groups;
    sweep->fold.row_warps = smm_divisor_of(row_warps);
    sweep->fold.block_height = (uint32_t)height;
    sweep->fold.interleaves = conversion->interleaves;
    sweep->fold.row_scales = conversion->to.scales;
    cut_into_tasks(1, height, sms * smm_max(1, BUSY_FOLD_WARPS / (height * row_warps)), sweep);
}

static void describe(const smm_conversion *conversion, int64_t sms, smm_sweep *sweep) {
    const smm_type type = conversion->from.layout.type;
    const bool counts_bytes = conversion->kind == SMM_CONVERSION_COPY;
    *sweep = (smm_sweep){
        .groups = smm_divisor_of(conversion->groups),
        .rows = (uint32_t)conversion->rows,
        .k = (uint32_t)(counts_bytes ? smm_type_bytes(type, conversion->k) : conversion->k),
        .written_k = (uint32_t)(counts_bytes ? smm_type_bytes(type, smm_sweep_written_k(conversion))
                                             : smm_sweep_written_k(conversion)),
        .mask = conversion->grouping == SMM_GROUPING_MASKED ? conversion->counts : NULL,
        .source = side_of(&conversion->from),
        .target = side_of(&conversion->to),
        .k_stride = smm_type_bytes(type, conversion->from.layout.k_stride),
        .source_end = smm_source_end(conversion),
    };
    if (conversion->kind == SMM_CONVERSION_FOLD) {
        describe_fold(conversion, sms, sweep);
        return;
    }
    int64_t busy_tasks = sms * BUSY_WARPS;
    if (conversion->is_gated) {
        describe_gated(conversion, busy_tasks, sweep);
        return;
    }
    if (smm_sweep_finds_row_scales(conversion)) {
        describe_quantizing(conversion, busy_tasks, sweep);
        return;
    }
    if (conversion->kind == SMM_CONVERSION_QUANTIZE) {
        describe_cast(conversion, sweep);
    } else if (conversion->kind != SMM_CONVERSION_COPY) {
        describe_decoding(conversion, sweep);
    } else {
        sweep->realign.source_order = conversion->from.layout.row_order;
        sweep->realign.target_order = conversion->to.layout.row_order;
        if (sweep->realign.source_order != SMM_ROWS_IN_ORDER || sweep->realign.target_order != SMM_ROWS_IN_ORDER) {
            busy_tasks = INT32_MAX;  // Shuffled rows are not evenly spaced.
        }
    }
    if (smm_sweep_transposes(conversion)) {
        const int64_t k_tiles = smm_ceil_div(sweep->written_k, SMM_PATCH_TILE_K);
        sweep->spans = smm_divisor_of(smm_ceil_div(sweep->rows, SMM_PATCH_TILE_ROWS));
        sweep->tasks = (uint32_t)(k_tiles * sweep->spans.value * sweep->groups.value * SMM_SWEEP_TURN);
    } else {
        const int64_t spans = smm_ceil_div(sweep->written_k, counts_bytes ? SMM_REALIGN_SPAN_BYTES : SMM_SWEEP_SPAN);
        cut_into_tasks(spans, 1, busy_tasks, sweep);
    }
}

// As little shared memory as keeps each SM to its share of the blocks, so that the next kernel has the rest.
static uint32_t spreading_bytes(int64_t blocks, const smm_device *device) {
    const int64_t share = smm_max(smm_ceil_div(blocks, device->processors), LEAST_SHARE);
    return share < MOST_SHARE ? (uint32_t)(smm_shared_bytes_each(device, share + 1) + SMM_SHARED_GRANULE) : 0;
}

static smm_status launch_sweep(smm_cuda_launch launch, int32_t sm_limit, const smm_device *device, void *stream) {
    if (sm_limit) {
        launch.blocks = (uint32_t)smm_min(launch.blocks, sm_limit);
    } else {
        launch.shared_bytes = (uint32_t)smm_max(launch.shared_bytes, spreading_bytes(launch.blocks, device));
    }
    return smm_cuda_run(device, &launch, stream);
}

static smm_cuda_launch launch_of_warps(smm_cuda_image *image, uint32_t tasks, int64_t warps, const void *params) {
    return (smm_cuda_launch){.image = image,
                             .blocks = (uint32_t)smm_ceil_div(tasks, warps),
                             .threads = (uint32_t)(warps * WARP),
                             .params = params};
}

static smm_cuda_launch launch_of_pair(const smm_conversion *first, smm_sweep_pair *pair) {
    const bool casts = first->kind == SMM_CONVERSION_QUANTIZE;
    const int64_t second_turns = smm_ceil_div(pair->of[1].tasks, SMM_SWEEP_TURN);
    const int64_t turns = smm_ceil_div(pair->of[0].tasks, SMM_SWEEP_TURN) + second_turns;
    pair->tasks = (uint32_t)(turns * SMM_SWEEP_TURN);
    pair->second_fraction = (uint32_t)smm_ceil_div(second_turns << 32, smm_max(turns, 1));
    const int64_t most_warps = (casts ? SMM_SWEEP_WIDE_THREADS : SMM_SWEEP_MAX_THREADS) / WARP;
    smm_cuda_launch launch =
        launch_of_warps(smm_sweep_image(first), pair->tasks, block_warps(first, pair->tasks, most_warps), pair);
    launch.shared_bytes = casts ? SMM_PATCH_TILE_ROWS * SMM_PATCH_TILE_K : 0;
    return launch;
}

static smm_cuda_launch launch_of_one(const smm_conversion *conversion, const smm_sweep *sweep) {
    if (conversion->kind == SMM_CONVERSION_FOLD) {
        return (smm_cuda_launch){.image = smm_sweep_image(conversion),
                                 .blocks = sweep->tasks,
                                 .threads = sweep->fold.block_height * sweep->fold.row_warps.value * WARP,
                                 .params = sweep};
    }
    const bool has_whole_rows = smm_sweep_finds_row_scales(conversion) && sweep->quantize.has_whole_rows;
    const int64_t warps = has_whole_rows ? smm_max(sweep->spans.value, 1)
                                         : block_warps(conversion, sweep->tasks, SMM_SWEEP_MAX_THREADS / WARP);
    return launch_of_warps(smm_sweep_image(conversion), sweep->tasks, warps, sweep);
}

smm_status smm_queue_sweeps(const smm_conversion *const *conversions, int count, const smm_device *device,
                            void *stream) {
    const smm_conversion *first = conversions[0];
    smm_sweep_pair pair = {0};
    for (int i = 0; i < count; i++) {
        describe(conversions[i], first->sm_limit ? first->sm_limit : device->processors, &pair.of[i]);
    }
    const smm_cuda_launch launch =
        smm_sweep_takes_pairs(first) ? launch_of_pair(first, &pair) : launch_of_one(first, &pair.of[0]);
    return launch_sweep(launch, first->sm_limit, device, stream);
}

static smm_sweep_side scales_side_of(const smm_conversion *conversion, const smm_side *side) {
    const smm_scales *scales = &side->layout.scales;
    const int64_t rows = scales->layout == SMM_SCALES_STRIDED ? 1 : 128;
    return (smm_sweep_side){.data = side->scales,
                            .group = scales->group_stride,
                            .row = smm_scale_offset(scales, conversion->k_blocks, rows, 0)};
}

smm_status smm_queue_retiling(const smm_conversion *conversion, const smm_device *device, void *stream) {
    const bool makes_tiles = conversion->from.layout.scales.layout == SMM_SCALES_STRIDED;
    const smm_side *plain = makes_tiles ? &conversion->from : &conversion->to;
    const smm_side *tiled = makes_tiles ? &conversion->to : &conversion->from;
    const int64_t tiles = smm_sweep_tiles_at_once(conversion);
    const int64_t across = smm_retile_vectors(makes_tiles, (uint32_t)tiles);
    const int64_t spans = smm_ceil_div(conversion->k_blocks / 4, WARP / across * tiles);
    const int64_t vectors = smm_round_up(conversion->rows, 128) / 4;
    const smm_sweep sweep = {.tasks = (uint32_t)(spans * conversion->groups * vectors / across),
                             .spans = smm_divisor_of(spans),
                             .groups = smm_divisor_of(conversion->groups),
                             .rows = (uint32_t)conversion->rows,
                             .k = (uint32_t)conversion->k_blocks,
                             .source = scales_side_of(conversion, &conversion->from),
                             .target = scales_side_of(conversion, &conversion->to),
                             .retile = {.makes_tiles = makes_tiles,
                                        .tiles = (uint32_t)tiles,
                                        .plain_order = plain->layout.row_order,
                                        .tiled_order = tiled->layout.row_order}};
    const int64_t warps = smm_max(RETILE_WARPS, block_warps(conversion, sweep.tasks, SMM_SWEEP_MAX_THREADS / WARP));
    const smm_cuda_launch launch = launch_of_warps(&smm_image_sweep_retile, sweep.tasks, warps, &sweep);
    return launch_sweep(launch, conversion->sm_limit, device, stream);
}
