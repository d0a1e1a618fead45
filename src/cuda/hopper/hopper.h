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
    smm_type a_scale_type;
    smm_type b_scale_type;
    smm_hopper_extras extras;
} smm_hopper_kernel;

static inline int32_t smm_hopper_consumers(const smm_hopper_kernel *kernel) {
    return kernel->teams * smm_hopper_team_size(kernel->loop, kernel->tile_m, kernel->tile_n);
}

static inline int32_t smm_hopper_rows_in_part(const smm_hopper_kernel *kernel) {
    return smm_hopper_part_rows(kernel->loop, kernel->tile_m, kernel->tile_n);
}

static inline bool smm_hopper_casts(const smm_hopper_kernel *kernel) {
    return smm_hopper_casts_a(kernel->loop, kernel->a_type);
}

static inline bool smm_hopper_gathers(const smm_hopper_kernel *kernel) {
    return (kernel->extras & SMM_EXTRAS_GATHERS) != 0;
}

static inline bool smm_hopper_quantizes(const smm_hopper_kernel *kernel) {
    return (kernel->extras & SMM_EXTRAS_QUANTIZES) != 0;
}

/// Whether the host cuts more and shorter tiles than the rows need, so as to give one to more of the SMs.
static inline bool smm_hopper_spreads_rows(const smm_gemm_desc *desc, const smm_settings *settings) {
    return settings->dealing == SMM_DEAL_TALLEST_FIRST && smm_grouping_is_static(desc->grouping);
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

/// Whether the kernel can finish D in registers.
bool smm_hopper_rounds_in_registers(const smm_hopper_kernel *kernel, const smm_product *product);

/// Whether D's rows are whole runs of 16 bytes that TMA could write, given an address on 16 bytes.
bool smm_hopper_stores_vectors(const smm_gemm_desc *desc);

/// How many different f32 scales of B the neighbouring columns of one entry have: 1, 2 where SwiGLU's gates alternate
/// with their partners, or 0 if there are more than the kernel can take.
int32_t smm_hopper_scales_in_entry(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc);

/// Whether a tile's one-byte scales are whole 128x4 units that TMA could copy, given an address on 16 bytes.
bool smm_hopper_has_scale_units(const smm_gemm_desc *desc, const smm_operand *operand);

// ---- cost.c ----

/// Sets the blocks and the time of each candidate. It drops those that the card cannot hold, and returns the rest's
/// count.
int smm_hopper_predict(const smm_hopper_kernel *kernel, const smm_product *product, smm_candidate *candidates,
                       int count);

// ---- launch.c ----

smm_status smm_hopper_run(const smm_hopper_kernel *kernel, const smm_call *call);

#endif
