// The host side of the Hopper kernels, shared among its files.
#ifndef SMM_CUDA_HOPPER_HOPPER_H
#define SMM_CUDA_HOPPER_HOPPER_H

#include "cuda/driver.h"
#include "cuda/hopper/device/params.h"
#include "cuda/plan/family.h"

/// A row of kernels.def.
typedef struct smm_hopper_kernel {
    smm_cuda_image *image;
    smm_hopper_loop loop;
    int32_t tile_m;
    int32_t tile_n;
    int32_t tile_k;
    int32_t residents;
    int32_t teams;
    smm_type a_type;
    smm_type b_type;
    smm_type b_scale_type;
} smm_hopper_kernel;

extern const smm_hopper_kernel smm_hopper_kernels[];

// ---- legality.c ----

/// What a product asks of a kernel, once its pre-passes have run.
typedef struct smm_hopper_needs {
    smm_hopper_loop loop;  ///< SMM_LOOP_FP8 stands for both orientations.
    smm_prepass_kind a_prepass;
    smm_prepass_kind b_prepass;
    smm_type a_type;  ///< As in the table.
    smm_type b_type;
    smm_type b_scale_type;
} smm_hopper_needs;

/// False if no main loop takes these formats.
bool smm_hopper_find_needs(const smm_gemm_desc *desc, smm_hopper_needs *needs);

/// Changes the needs of MX operands to those of the loop that folds their scales. False if that cannot take them.
bool smm_hopper_find_folded_needs(const smm_gemm_desc *desc, smm_hopper_needs *needs);

/// `desc` is the rewritten one, as in all that follows.
bool smm_hopper_kernel_is_legal(const smm_hopper_kernel *kernel, const smm_hopper_needs *needs,
                                const smm_gemm_desc *desc);

/// Whether TMA reads B with N, not K, as the contiguous axis.
bool smm_hopper_b_is_n_major(const smm_gemm_desc *desc);

/// Whether the kernel can finish D in registers, given an address on 16 bytes.
bool smm_hopper_rounds_in_registers(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc);

/// Whether each so many neighbouring columns have the same scales of B.
bool smm_hopper_columns_share_scales(const smm_gemm_desc *desc, int32_t columns);

/// The unswapped FP8 loop cannot apply a scale of B to each column. One that covers all of K can wait for the epilogue,
/// as an alpha. Returns `desc`, or `moved` with that done.
const smm_gemm_desc *smm_hopper_move_column_scales(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc,
                                                   smm_gemm_desc *moved);

/// The values of SMM_SETTING_BALANCE.
enum { SMM_BALANCE_NONE = 1, SMM_BALANCE_SHARES, SMM_BALANCE_SORTED };

/// Whether the scheduler may deal out equal shares of parts in place of whole tiles.
static inline bool smm_hopper_may_deal_parts(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc) {
    const bool suits = smm_hopper_converts_b(kernel->loop)
                           ? kernel->tile_m >= 128
                           : kernel->tile_m >= 192 && smm_grouping_is_static(desc->grouping);
    return suits && desc->groups <= SMM_MOST_SHARED_GROUPS && desc->grouping != SMM_GROUPING_ROW_INDEX &&
           !smm_groups_along_k(desc->grouping);
}

/// Whether it may cut more tiles than it must, and deal the tallest first. Where the host knows the rows, its
/// choice of kernel does that.
static inline bool smm_hopper_may_sort_tiles(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc) {
    return kernel->tile_m >= (smm_hopper_converts_b(kernel->loop) ? 128 : 192) &&
           desc->groups <= SMM_MOST_SORTED_GROUPS && !smm_grouping_is_static(desc->grouping) &&
           desc->grouping != SMM_GROUPING_ROW_INDEX && !smm_groups_along_k(desc->grouping);
}

static inline int32_t smm_hopper_consumers(const smm_hopper_kernel *kernel) {
    return kernel->teams * smm_hopper_team_size(kernel->loop, kernel->tile_m, kernel->tile_n);
}

static inline bool smm_hopper_scales_in_loop(const smm_gemm_desc *desc, const smm_scales *scales) {
    return scales->type != SMM_TYPE_NONE && !smm_scales_are_a_factor(desc, scales);
}

/// Whether a pre-pass makes tensor maps for each group, in the main kernel's workspace.
static inline bool smm_hopper_needs_group_maps(const smm_gemm_desc *desc) {
    return desc->grouping == SMM_GROUPING_K_PACKED && desc->k > 0 && desc->groups > 0;
}

// ---- cost.c ----

/// The rows that a group is expected to have.
float smm_hopper_typical_rows(const smm_gemm_desc *desc);

/// A way to launch a kernel.
typedef struct smm_hopper_launch {
    int32_t split;
    int32_t multicast;
    int32_t per_sm;
    int32_t balance;
    int32_t blocks;
    float nanoseconds;  ///< Predicted.
} smm_hopper_launch;

/// Replaces `best`, which has no blocks at first, and returns true if some launch of this kernel that `forcing` allows
/// is predicted to be faster.
bool smm_hopper_improve_launch(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, const smm_device *device,
                               const smm_forcing *forcing, smm_hopper_launch *best);

// ---- launch.c ----

smm_status smm_hopper_run(const smm_cuda_choice *choice, const smm_device *device, const smm_gemm_args *given,
                          void *stream);

#endif
