// A launch of a portable kernel, and the sizes that both its plan and its cost follow from.
#ifndef SMM_CUDA_PORTABLE_PORTABLE_H
#define SMM_CUDA_PORTABLE_PORTABLE_H

#include "cuda/plan/family.h"
#include "cuda/portable/device/params.h"

typedef struct smm_portable_launch {
    smm_portable_kind kind;
    int32_t tile_m;
    int32_t splits;
    int32_t shared_rounds;  ///< How many of the last rounds become equal shares.
} smm_portable_launch;

static inline int64_t smm_portable_column_tiles(const smm_gemm_desc *desc) {
    return smm_ceil_div(desc->n, SMM_PORTABLE_TILE_N);
}

/// For smm_schedule.band.
static inline int32_t smm_portable_stacked_tiles(int32_t tile_m) {
    return 1024 / tile_m;
}

static inline double smm_portable_partial_bytes(const smm_gemm_desc *desc, int32_t splits) {
    const double rows = (double)desc->groups * (double)desc->m;
    return splits == 1 ? 0
                       : rows * (double)smm_portable_column_tiles(desc) * SMM_PORTABLE_TILE_N * splits * sizeof(float);
}

/// The blocks on an SM. Under an SM limit, only one is sure to keep to it.
static inline int32_t smm_portable_residents(const smm_portable_launch *launch, const smm_gemm_desc *desc,
                                             const smm_device *device) {
    const smm_portable_geometry geometry = smm_portable_geometry_of(launch->kind, launch->tile_m);
    const int64_t by_memory =
        (device->shared_memory_bytes + SMM_RESERVED_SHARED_BYTES) / (geometry.shared_bytes + SMM_RESERVED_SHARED_BYTES);
    return desc->sm_limit != 0 ? 1 : (int32_t)smm_max(smm_min(by_memory, geometry.blocks_by_registers), 1);
}

/// The blocks that the card runs at once.
static inline int32_t smm_portable_slots(const smm_portable_launch *launch, const smm_gemm_desc *desc,
                                         const smm_device *device) {
    return smm_usable_sms(desc, device) * smm_portable_residents(launch, desc, device);
}

/// For a launch that has shared rounds, and a block in every slot.
static inline smm_shares smm_portable_shares(const smm_portable_launch *launch, const smm_gemm_desc *desc,
                                             const smm_device *device) {
    const smm_schedule schedule = {.groups = (int32_t)desc->groups,
                                   .m = (int32_t)desc->m,
                                   .column_tiles = (int32_t)smm_portable_column_tiles(desc),
                                   .band = smm_portable_stacked_tiles(launch->tile_m)};
    const int64_t tiles = desc->groups * smm_ceil_div(desc->m, launch->tile_m) * schedule.column_tiles;
    const int32_t slots = smm_portable_slots(launch, desc, device);
    const int64_t whole_rounds = smm_max(smm_ceil_div(tiles, slots) - launch->shared_rounds, 0);
    return smm_shares_after(&schedule, (uint32_t)launch->tile_m, (uint32_t)slots, (uint32_t)whole_rounds);
}

/// A rough time in SM clocks, good only for ranking.
double smm_portable_estimate(const smm_portable_launch *launch, const smm_gemm_desc *desc, const smm_device *device);

#endif
