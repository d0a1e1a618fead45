// The family of streaming kernels, for few rows on every card from sm_80 on: what they take, their choice and launch.
#include "cuda/plan/family.h"

#include <math.h>
#include <string.h>

#include "core/backend.h"
#include "core/error.h"
#include "core/formats.h"
#include "cuda/driver.h"
#include "cuda/stream/device/params.h"

#define SMM_KERNEL(name, ...) extern smm_cuda_image smm_image_##name;
#include "cuda/stream/kernels.def"
#undef SMM_KERNEL

typedef struct stream_kernel {
    smm_cuda_image *image;
    smm_stream_format a;
    smm_stream_format b;
    int32_t tile_m;
    int32_t tile_n;
    int32_t step_k;
} stream_kernel;

static const stream_kernel kernels[] = {
#define SMM_KERNEL(name, a, b, ...) {&smm_image_##name, SMM_STREAM_##a, SMM_STREAM_##b, __VA_ARGS__},
#include "cuda/stream/kernels.def"
#undef SMM_KERNEL
};

enum {
    KERNEL_COUNT = sizeof kernels / sizeof kernels[0],
    CHUNK_BYTES = 16,
    LONGEST_K = 1 << 28,  // Keeps byte offsets along a row within 31 bits.
    HOPPER_CAPABILITY = 90,
    MMA_ROWS = 8,
    MOST_ROWS = 16,
    SHARED_GRANULE = 128,
};

static void kernel_query(int32_t index, smm_kernel_info *info) {
    const stream_kernel *kernel = &kernels[index];
    info->name = kernel->image->name;
    info->tile_m = kernel->tile_m;
    info->tile_n = kernel->tile_n;
    info->tile_k = kernel->step_k;
}

// ---- What the kernels take ----

static bool has_whole_chunks(const smm_operand *operand, int64_t k) {
    const int64_t row_bytes = smm_type_bytes(operand->type, operand->row_stride);
    const int64_t starts = operand->alignment | row_bytes | smm_type_bytes(operand->type, operand->group_stride);
    return operand->k_stride == 1 && starts % CHUNK_BYTES == 0 && row_bytes <= UINT32_MAX &&
           k * smm_type_bits(operand->type) % (8 * CHUNK_BYTES) == 0;
}

static bool has_span_scales(const smm_scales *scales, int64_t rows, int64_t k) {
    const bool rows_by_shift = scales->block_rows >= rows || (scales->block_rows & (scales->block_rows - 1)) == 0;
    return scales->type == SMM_TYPE_F32 && rows_by_shift &&
           (scales->block_k == SMM_STREAM_SPAN || scales->block_k >= k);
}

static bool has_scale_words(const smm_operand *operand, smm_stream_traits traits, int64_t k) {
    const smm_scales *scales = &operand->scales;
    const bool in_words = scales->layout != SMM_SCALES_STRIDED ||
                          ((scales->k_stride == 1 || scales->block_k >= k) && scales->row_stride % 4 == 0);
    return scales->type == traits.scale && scales->block_k * traits.span_scale_bytes == SMM_STREAM_SPAN &&
           scales->block_rows == 1 && in_words && scales->group_stride % 4 == 0 && operand->scales_alignment >= 4;
}

// A kernel counts the bytes of a group's scales in 32 bits.
static bool has_scales_in_reach(const smm_gemm_desc *desc, const smm_scales *scales, int64_t rows) {
    const int64_t padded_rows = smm_padded_group_row(rows + 128, desc->groups);
    const double row_bytes = (double)(scales->layout == SMM_SCALES_STRIDED ? 4 * scales->row_stride : desc->k / 16 + 4);
    return (double)padded_rows * row_bytes + 4.0 * (double)scales->k_stride < UINT32_MAX;
}

static bool has_format(const smm_gemm_desc *desc, const smm_operand *operand, int64_t rows, smm_stream_format format) {
    const smm_stream_traits traits = smm_stream_traits_of(format);
    if (operand->type != traits.element || operand->cast_type != SMM_TYPE_NONE || !has_whole_chunks(operand, desc->k) ||
        !has_scales_in_reach(desc, &operand->scales, rows)) {
        return false;
    }
    switch (traits.scale) {
        case SMM_TYPE_NONE:
            return operand->scales.type == SMM_TYPE_NONE;
        case SMM_TYPE_F32:
            return has_span_scales(&operand->scales, rows, desc->k);
        default:
            return has_scale_words(operand, traits, desc->k);
    }
}

static int32_t spread_shift_of(const stream_kernel *kernel, const smm_gemm_desc *desc) {
    return desc->b.scales.layout == SMM_SCALES_TILED_128X4 ? __builtin_ctz(128 / kernel->tile_n) : 0;
}

static int64_t column_tiles_of(const stream_kernel *kernel, const smm_gemm_desc *desc) {
    const int64_t in_turn = INT64_C(1) << spread_shift_of(kernel, desc);
    const int64_t columns = in_turn * kernel->tile_n;
    return desc->n / columns * in_turn + smm_min(smm_ceil_div(desc->n % columns, 8), in_turn);
}

static bool takes(const stream_kernel *kernel, const smm_gemm_desc *desc) {
    return has_format(desc, &desc->a, desc->m, kernel->a) && has_format(desc, &desc->b, desc->n, kernel->b) &&
           smm_most_tiles(desc, kernel->tile_m, column_tiles_of(kernel, desc)) <= INT32_MAX;
}

// ---- How a launch fills an SM ----

typedef struct stream_launch {
    int32_t stage_rows;
    int32_t stage_bytes;
    int32_t shared_bytes;
    int32_t blocks_on_sm;  // 0 if none fits.
} stream_launch;

static stream_launch launch_of(const stream_kernel *kernel, const smm_gemm_desc *desc, const smm_device *device,
                               int32_t warps) {
    const smm_stream_stage stage =
        smm_stream_stage_of(kernel->a, kernel->b, kernel->tile_m, kernel->tile_n, kernel->step_k);
    const int64_t rows = smm_max(smm_min(desc->m, kernel->tile_m), 1);
    const int64_t sums_bytes = kernel->tile_m * (kernel->tile_n + SMM_STREAM_SUMS_PADDING) * (int64_t)sizeof(float);
    const int64_t a_bytes = rows * kernel->step_k * smm_stream_traits_of(kernel->a).bits / 8;
    const int64_t stage_bytes = smm_round_up(smm_max(stage.a + a_bytes, sums_bytes), SHARED_GRANULE);
    const int64_t sm_bytes = device->shared_memory_bytes + SMM_RESERVED_SHARED_BYTES;
    const int64_t block_bytes = smm_stream_stages(kernel->tile_n) * stage_bytes * warps + SMM_RESERVED_SHARED_BYTES;
    const int64_t slots = smm_min(SMM_STREAM_WARPS_ON_SM / warps, sm_bytes / block_bytes);
    if (slots == 0) {
        return (stream_launch){0};
    }
    // Blocks start wherever the kernel before has left room, and would crowd onto the SMs that it leaves first.
    const int64_t tiles = smm_max(smm_most_tiles(desc, kernel->tile_m, column_tiles_of(kernel, desc)), 1);
    const int64_t share = smm_min(slots, smm_ceil_div(tiles, device->processors));
    return (stream_launch){
        .stage_rows = (int32_t)rows,
        .stage_bytes = (int32_t)stage_bytes,
        // Asking for a whole share of the memory fixes how many blocks an SM holds.
        .shared_bytes = (int32_t)(sm_bytes / share / SHARED_GRANULE * SHARED_GRANULE - SMM_RESERVED_SHARED_BYTES),
        // Under an SM limit, only one block to an SM is sure to keep to it.
        .blocks_on_sm = desc->sm_limit != 0 ? 1 : (int32_t)slots,
    };
}

// ---- The choice ----

// Whether these kernels come before the other families'. They decode B afresh for each tile of rows, and Hopper's own
// are as quick where neither operand needs decoding, or where A has more rows than one mma takes. With 4-bit weights,
// whose bytes are few beside A's, that holds from half as many rows.
static bool has_few_rows(const smm_gemm_desc *desc, const smm_device *device, const smm_forcing *forcing) {
    // Groups differ in size, so some must be expected to have half as many rows again.
    const int64_t typical = smm_likely_rows(desc);
    const int64_t rows = smm_grouping_is_static(desc->grouping) ? typical : smm_min(typical + typical / 2, desc->m);
    if (device->capability != HOPPER_CAPABILITY || forcing->prefix_length > 0) {
        return rows <= MOST_ROWS;
    }
    const int64_t most = desc->b.type == SMM_TYPE_E2M1 ? MMA_ROWS / 2 : MMA_ROWS;
    return rows <= most && !(desc->a.scales.type == SMM_TYPE_F32 && desc->b.scales.type == SMM_TYPE_F32);
}

// A rough time in SM clocks, good only for ranking. An SM's four schedulers bound it, or else the chain of turns that
// one warp goes through.
static double estimate_clocks(const stream_kernel *kernel, const smm_gemm_desc *desc, const smm_device *device,
                              int32_t warps, int32_t blocks_on_sm) {
    const double mma_clocks = 6;
    const double decode_clocks = 17;  // For the 256 values that an mma takes from B.
    const double turn_clocks = 130;
    const double tile_clocks = 350;
    const double lone_slowdown = 1.6;
    const double memory_latency = 1500;
    const double fragments_m = kernel->tile_m / (double)MMA_ROWS;
    const double a_clocks = (smm_stream_traits_of(kernel->a).bits == 4 ? decode_clocks : 6) * kernel->tile_m;
    const double b_clocks = (decode_clocks + mma_clocks * fragments_m) * kernel->tile_n;
    const double step = (a_clocks + b_clocks) * kernel->step_k / 256 + turn_clocks;
    const int64_t k_tiles = smm_ceil_div(desc->k, kernel->step_k);
    const double tiles = (double)desc->groups *
                         (double)smm_ceil_div(smm_max(smm_likely_rows(desc), 1), kernel->tile_m) *
                         (double)column_tiles_of(kernel, desc);
    const int32_t processors = smm_usable_sms(desc, device);
    // Some schedulers get fewer warps than others if a block has an SM to itself, or if blocks have an odd number.
    const double shared_schedulers = warps % 2 == 0 ? 4 : 3.7;
    const double schedulers = tiles > processors ? shared_schedulers : warps / (double)smm_ceil_div(warps, 4);
    const double by_schedulers =
        smm_rounds(tiles, processors) * ((double)k_tiles * step + warps * tile_clocks) / schedulers;
    const double lone_step = fmax(step * lone_slowdown, memory_latency / smm_stream_stages(kernel->tile_n));
    const double lone_tile = (double)smm_ceil_div(k_tiles, warps) * lone_step + tile_clocks * 4;
    const double by_latency = smm_rounds(tiles, processors * blocks_on_sm) * lone_tile;
    // The two bounds never overlap perfectly, and the tiles of unequal groups do not end together.
    return fmax(by_schedulers, by_latency) + 0.25 * fmin(by_schedulers, by_latency) +
           (smm_grouping_is_static(desc->grouping) ? 0 : lone_tile);
}

static bool choose(const smm_gemm_desc *desc, const smm_device *device, const smm_forcing *forcing,
                   smm_cuda_choice *choice) {
    const bool named = forcing->prefix_length > strlen("portable_");
    if (desc->k == 0 || desc->k > LONGEST_K || smm_groups_along_k(desc->grouping) || desc->batch_invariant ||
        !smm_forcing_sets_only(forcing, SMM_SETTING_SPLIT) || !(named || has_few_rows(desc, device, forcing))) {
        return false;
    }
    const smm_prepass_kind a_prepass = desc->a.cast_type != SMM_TYPE_NONE ? SMM_PREPASS_CAST : SMM_PREPASS_NONE;
    smm_prepasses_plan(desc, a_prepass, SMM_PREPASS_NONE, &choice->prepasses);
    desc = &choice->prepasses.rewritten;
    double least = INFINITY;
    for (int32_t i = 0; i < KERNEL_COUNT; i++) {
        const stream_kernel *kernel = &kernels[i];
        if (!takes(kernel, desc) || !smm_forcing_allows_kernel(forcing, kernel->image->name)) {
            continue;
        }
        for (int32_t warps = 1; warps <= SMM_STREAM_MOST_WARPS; warps++) {
            const int32_t blocks_on_sm = launch_of(kernel, desc, device, warps).blocks_on_sm;
            const bool allowed = blocks_on_sm > 0 && smm_forcing_allows(forcing, SMM_SETTING_SPLIT, warps);
            const double clocks = allowed ? estimate_clocks(kernel, desc, device, warps, blocks_on_sm) : INFINITY;
            if (clocks < least) {
                const int64_t tiles = smm_most_tiles(desc, kernel->tile_m, column_tiles_of(kernel, desc));
                least = clocks;
                choice->kernel = i;
                choice->settings[SMM_SETTING_SPLIT] = warps;
                choice->blocks = (int32_t)smm_max(smm_min(tiles, smm_usable_sms(desc, device) * blocks_on_sm), 1);
            }
        }
    }
    choice->workspace_bytes = smm_schedule_workspace_bytes(desc);
    choice->launches = 1;
    return choice->blocks > 0;
}

// ---- The launch ----

static smm_stream_scales scales_params(const smm_scales *scales, const void *data, int64_t rows, int64_t k) {
    if (scales->type == SMM_TYPE_NONE) {
        return (smm_stream_scales){0};
    }
    if (scales->type == SMM_TYPE_F32) {
        return (smm_stream_scales){
            .data = data,
            .group_stride = 4 * scales->group_stride,
            .band_shift = scales->block_rows >= rows ? 0 : (uint32_t)__builtin_ctzll((uint64_t)scales->block_rows),
            .band_stride = (uint32_t)(4 * scales->row_stride),
            .word_stride = (uint32_t)(4 * scales->k_stride)};
    }
    const int64_t k_blocks = smm_ceil_div(k, scales->block_k);
    const uint32_t band_shift = scales->layout == SMM_SCALES_STRIDED     ? 0
                                : scales->layout == SMM_SCALES_TILED_8X4 ? 3
                                                                         : 7;
    const uint32_t band_mask = (1U << band_shift) - 1;
    return (smm_stream_scales){.data = data,
                               .group_stride = scales->group_stride,
                               .band_shift = band_shift,
                               .band_stride = (uint32_t)smm_scale_offset(scales, k_blocks, band_mask + 1, 0),
                               .row_mask = band_mask & 31,
                               .row_stride = (uint32_t)smm_scale_offset(scales, k_blocks, 1, 0),
                               .quarter_stride = (uint32_t)smm_scale_offset(scales, k_blocks, band_mask & 32, 0),
                               .word_stride = (uint32_t)smm_scale_offset(scales, k_blocks, 0, 4),
                               .pads_groups = scales->layout == SMM_SCALES_TILED_128X4_PER_GROUP};
}

static smm_stream_operand operand_params(const smm_operand *operand, const smm_operand_args *args, int64_t rows,
                                         int64_t k) {
    return (smm_stream_operand){.data = args->data,
                                .group_stride = smm_type_bytes(operand->type, operand->group_stride),
                                .row_stride = (uint32_t)smm_type_bytes(operand->type, operand->row_stride),
                                .scales = scales_params(&operand->scales, args->scales, rows, k)};
}

static smm_status run(const smm_cuda_choice *choice, const smm_device *device, const smm_gemm_args *args,
                      void *stream) {
    const smm_gemm_desc *desc = &choice->prepasses.rewritten;
    const stream_kernel *kernel = &kernels[choice->kernel];
    const int32_t warps = choice->settings[SMM_SETTING_SPLIT];
    const stream_launch launch = launch_of(kernel, desc, device, warps);
    const int64_t k_tiles = smm_ceil_div(desc->k, kernel->step_k);
    smm_stream_params params = {
        .a = operand_params(&desc->a, &args->a, desc->m, desc->k),
        .b = operand_params(&desc->b, &args->b, desc->n, desc->k),
        .b_row_order = desc->b.row_order,
        .spread_shift = (uint32_t)spread_shift_of(kernel, desc),
        .steps = (uint32_t)k_tiles,
        .end_step = (uint32_t)smm_round_up(k_tiles, warps),
        .stage_bytes = (uint32_t)launch.stage_bytes,
        .stage_rows = (uint32_t)launch.stage_rows,
    };
    SMM_TRY(smm_schedule_prepare(desc, args->counts, args->workspace, device, stream, &params.schedule));
    params.schedule.column_tiles = (int32_t)column_tiles_of(kernel, desc);
    // The row tiles of a column run together, so that B is read from memory once.
    params.schedule.band = (int32_t)smm_max(smm_min(smm_ceil_div(desc->m, kernel->tile_m), 8), 1);
    smm_epilogue_prepare(desc, args, &params.epilogue);
    const smm_cuda_launch queued = {.image = kernel->image,
                                    .blocks = (uint32_t)choice->blocks,
                                    .threads = 32 * (uint32_t)warps,
                                    .shared_bytes = (uint32_t)launch.shared_bytes,
                                    .params = &params};
    return smm_cuda_run(device, &queued, stream);
}

const smm_cuda_family smm_stream_family = {
    .kernel_count = KERNEL_COUNT, .kernel_query = kernel_query, .choose = choose, .run = run};
