// The host side of the tiled kernels for every card from sm_80 on. Between them they take every valid descriptor.
#ifndef SMM_CUDA_PORTABLE_PORTABLE_H
#define SMM_CUDA_PORTABLE_PORTABLE_H

#include "cuda/plan/family.h"
#include "cuda/portable/device/params.h"

/// A row of kernels.def.
typedef struct smm_portable_kernel {
    smm_cuda_image *image;
    smm_portable_kind kind;
    int32_t tile_m;
} smm_portable_kernel;

static inline int64_t smm_portable_column_tiles(const smm_gemm_desc *desc) {
    return smm_ceil_div(desc->n, SMM_PORTABLE_TILE_N);
}

static inline double smm_portable_partial_bytes(const smm_gemm_desc *desc, int32_t splits) {
    const double rows = (double)desc->groups * (double)desc->m;
    return splits == 1 ? 0
                       : rows * (double)smm_portable_column_tiles(desc) * SMM_PORTABLE_TILE_N * splits * sizeof(float);
}

// ---- legality.c ----

bool smm_portable_route(const smm_portable_kernel *kernel, const smm_product *given, smm_route *route);

/// Whether the kernel takes the product that its route leaves.
bool smm_portable_takes(const smm_portable_kernel *kernel, const smm_gemm_desc *desc);

bool smm_portable_allows(const smm_gemm_desc *desc, int64_t tiles, const smm_settings *settings);

// ---- cost.c ----

/// A rough time in SM clocks.
double smm_portable_clocks(const smm_portable_kernel *kernel, const smm_product *product, const smm_settings *settings);

// ---- launch.c ----

/// The blocks on an SM.
int32_t smm_portable_residents(const smm_portable_kernel *kernel, const smm_product *product);

/// For a launch with a block in every slot of the card.
smm_shares smm_portable_shares(const smm_portable_kernel *kernel, const smm_product *product, int32_t shared_rounds);

smm_status smm_portable_run(const smm_portable_kernel *kernel, const smm_call *call);

#endif
