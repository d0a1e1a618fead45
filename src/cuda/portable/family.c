// The family of kernels for every card from sm_80 on: what each takes, the choice among them, and its launch.
// Between them they take every valid descriptor.
#include <math.h>

#include "core/error.h"
#include "core/formats.h"
#include "cuda/driver.h"
#include "cuda/portable/portable.h"

#define SMM_KERNEL(name, source, kind, tile_m) extern smm_cuda_image smm_image_##name;
#include "cuda/portable/kernels.def"
#undef SMM_KERNEL
extern smm_cuda_image smm_image_portable_reduce;

typedef struct portable_kernel {
    smm_cuda_image *image;
    smm_portable_kind kind;
    int32_t tile_m;
} portable_kernel;

static const portable_kernel kernels[] = {
#define SMM_KERNEL(name, source, kind, tile_m) {&smm_image_##name, SMM_PORTABLE_##kind, tile_m},
#include "cuda/portable/kernels.def"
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
    MOST_SHARED_ROUNDS = 2,
    MOST_SHARED_TILES = 1 << 27,  // Keeps the places of their bands within 31 bits.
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
    const bool are_fp8 = is_fp8(a) && is_fp8(b) && has_step_scales(desc, a) && has_step_scales(desc, b);
    switch (kind) {
        case SMM_PORTABLE_FP8:
            return are_fp8;
        case SMM_PORTABLE_FP8_STRIPS:
            return are_fp8 && suits_strips(desc);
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

static int64_t most_tiles(const smm_gemm_desc *desc, int32_t tile_m) {
    return smm_most_tiles(desc, tile_m, smm_portable_column_tiles(desc));
}

static smm_portable_launch launch_of(const smm_cuda_choice *choice) {
    const portable_kernel *kernel = &kernels[choice->kernel];
    return (smm_portable_launch){.kind = kernel->kind,
                                 .tile_m = kernel->tile_m,
                                 .splits = choice->settings[SMM_SETTING_SPLIT],
                                 .shared_rounds = (int32_t)smm_max(choice->settings[SMM_SETTING_BALANCE] - 1, 0)};
}

static bool is_possible(const smm_portable_launch *launch, const smm_gemm_desc *desc) {
    const bool whole_rows = smm_grouping_is_static(desc->grouping);
    if (launch->shared_rounds > 0) {
        const int64_t tiles = most_tiles(desc, launch->tile_m);
        return whole_rows && launch->splits == 1 && tiles > 0 && tiles <= MOST_SHARED_TILES;
    }
    return launch->splits == 1 || (whole_rows && !desc->batch_invariant &&
                                   smm_portable_partial_bytes(desc, launch->splits) <= MOST_PARTIAL_BYTES);
}

static bool is_allowed(const smm_cuda_choice *choice, const smm_forcing *forcing) {
    for (int setting = 0; setting < SMM_SETTING_COUNT; setting++) {
        if (!smm_forcing_allows(forcing, (smm_setting)setting, choice->settings[setting])) {
            return false;
        }
    }
    return true;
}

static void fill_choice(const smm_gemm_desc *desc, const smm_device *device, smm_cuda_choice *choice) {
    const portable_kernel *kernel = &kernels[choice->kernel];
    const smm_portable_launch launch = launch_of(choice);
    const int32_t splits = launch.splits;
    const int64_t slots = smm_portable_slots(&launch, desc, device);
    const int64_t tiles = launch.shared_rounds > 0 ? slots : smm_min(most_tiles(desc, kernel->tile_m), slots);
    smm_prepasses_plan(desc, prepass_of(kernel->kind, desc, &desc->a), prepass_of(kernel->kind, desc, &desc->b),
                       &choice->prepasses);
    choice->blocks = (int32_t)smm_max(smm_min(tiles * splits, slots), 1);
    choice->workspace_bytes = smm_schedule_workspace_bytes(desc) + (size_t)smm_portable_partial_bytes(desc, splits);
    choice->launches = 1 + (splits > 1);
}

// The first of the kinds that add their sums in this one's order.
static smm_portable_kind order_of(smm_portable_kind kind) {
    return smm_portable_has_strips(kind) ? SMM_PORTABLE_FP8 : kind;
}

static bool choose(const smm_gemm_desc *desc, const smm_device *device, const smm_forcing *forcing,
                   smm_cuda_choice *choice) {
    const portable_kernel *best = NULL;
    double least = INFINITY;
    for (int32_t i = 0; i < KERNEL_COUNT; i++) {
        const portable_kernel *kernel = &kernels[i];
        // The first order of sums that fits is kept whatever the shape.
        if ((best != NULL && order_of(kernel->kind) != order_of(best->kind)) ||
            !smm_forcing_allows_kernel(forcing, kernel->image->name) || !takes(kernel->kind, desc) ||
            most_tiles(desc, kernel->tile_m) > INT32_MAX) {
            continue;
        }
        const int32_t balances = smm_portable_has_strips(kernel->kind) ? 1 + MOST_SHARED_ROUNDS : 1;
        for (int32_t way = 0; way < balances * MOST_SPLITS; way++) {
            smm_cuda_choice candidate = *choice;
            candidate.kernel = i;
            candidate.settings[SMM_SETTING_SPLIT] = 1 + way % MOST_SPLITS;
            candidate.settings[SMM_SETTING_BALANCE] = balances == 1 ? 0 : 1 + way / MOST_SPLITS;
            const smm_portable_launch launch = launch_of(&candidate);
            const bool allowed = is_allowed(&candidate, forcing) && is_possible(&launch, desc);
            const double clocks = allowed ? smm_portable_estimate(&launch, desc, device) : INFINITY;
            if (clocks < least) {
                least = clocks;
                best = kernel;
                *choice = candidate;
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
    const int64_t needed =
        smm_ceil_div(desc->groups * desc->m * smm_portable_column_tiles(desc) * TILE_N, sums_per_block);
    const smm_cuda_launch launch = {
        .image = &smm_image_portable_reduce,
        .blocks = (uint32_t)(desc->sm_limit != 0 ? smm_min(needed, desc->sm_limit) : needed),
        .threads = SMM_PORTABLE_REDUCE_THREADS,
        .params = params};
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
    params.schedule.column_tiles = (int32_t)smm_portable_column_tiles(desc);
    params.schedule.band = smm_portable_stacked_tiles(kernel->tile_m);
    const smm_portable_launch chosen = launch_of(choice);
    if (chosen.shared_rounds > 0) {
        params.shares = smm_portable_shares(&chosen, desc, device);
    }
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
