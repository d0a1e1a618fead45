// A CPU kernel computes one tile; the scheduler deals out the tiles.
#ifndef SMM_CPU_KERNEL_H
#define SMM_CPU_KERNEL_H

#include "core/features.h"
#include "cpu/tile.h"

enum { SMM_CACHE_LINE = 64 };

/// What every CPU kernel supports through the code that they share: the casts, the scheduler and the epilogue.
#define SMM_CPU_SHARED_FEATURES                                                                                 \
    (SMM_FEATURES_OF_CASTS | SMM_FEATURES_OF_ROW_GROUPS | SMM_FEATURES_OF_K_GROUPS | SMM_FEATURES_OF_EPILOGUE | \
     SMM_FEATURE_D_SCALES | SMM_FEATURE_ZERO_UNUSED_ROWS | SMM_FEATURE_ZERO_ROWS_AFTER_RUNS |                   \
     SMM_FEATURE_BATCH_INVARIANT)

typedef struct smm_cpu_kernel {
    const char *name;
    const char *summary;
    smm_features supports;
    int32_t tile_m;  ///< The innermost step, as the kernel table reports it.
    int32_t tile_n;
    int32_t tile_k;
    bool (*runs_here)(void);
    /// The scratch for a tile of up to `rows` rows, which need only be aligned to a cache line.
    size_t (*scratch_bytes)(int64_t rows);
    /// Writes the tile's part of D. An element's bits must not depend on where the tile's edges lie.
    void (*compute)(const smm_tile *tile, void *scratch);
} smm_cpu_kernel;

extern const smm_cpu_kernel smm_cpu_reference_kernel;
extern const smm_cpu_kernel smm_cpu_plain_kernel;
#ifdef __x86_64__
extern const smm_cpu_kernel smm_cpu_avx2_kernel;
extern const smm_cpu_kernel smm_cpu_avx512_kernel;
#endif

/// Computes every tile of a product without casts, whose counts have been checked, on up to `threads` threads.
smm_status smm_cpu_schedule(const smm_cpu_kernel *kernel, const smm_gemm_desc *desc, const smm_gemm_args *args,
                            int threads);

#endif
