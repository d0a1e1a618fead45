// The host side of the Hopper kernels, shared among its files.
#ifndef SMM_CUDA_HOPPER_HOPPER_H
#define SMM_CUDA_HOPPER_HOPPER_H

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

static inline int32_t smm_hopper_consumers(const smm_hopper_kernel *kernel) {
    return kernel->teams * smm_hopper_team_size(kernel->loop, kernel->tile_m, kernel->tile_n);
}

static inline bool smm_hopper_scales_in_loop(const smm_gemm_desc *desc, const smm_scales *scales) {
    return scales->type != SMM_TYPE_NONE && !smm_scales_are_a_factor(desc, scales);
}

/// Whether a launch of its own makes tensor maps for each group, in the workspace.
static inline bool smm_hopper_needs_group_maps(const smm_gemm_desc *desc) {
    return desc->grouping == SMM_GROUPING_K_PACKED && desc->k > 0 && desc->groups > 0;
}

// ---- legality.c ----

bool smm_hopper_route(const smm_hopper_kernel *kernel, const smm_product *given, smm_route *route);

/// Whether the kernel takes the product that its route leaves. All that follows is about that product too.
bool smm_hopper_takes(const smm_hopper_kernel *kernel, const smm_product *product);

bool smm_hopper_allows(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, const smm_settings *settings);

/// Whether TMA reads B with N, not K, as the contiguous axis.
bool smm_hopper_b_is_n_major(const smm_gemm_desc *desc);

/// Whether the kernel can finish D in registers, given an address on 16 bytes.
bool smm_hopper_rounds_in_registers(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc);

/// Whether each so many neighbouring columns have the same scales of B.
bool smm_hopper_columns_share_scales(const smm_gemm_desc *desc, int32_t columns);

// ---- cost.c ----

/// Sets the blocks and the time of each candidate. It drops those that the card cannot hold, and returns the rest's
/// count.
int smm_hopper_predict(const smm_hopper_kernel *kernel, const smm_product *product, smm_candidate *candidates,
                       int count);

// ---- launch.c ----

smm_status smm_hopper_run(const smm_hopper_kernel *kernel, const smm_call *call);

#endif
