// The loops that every conversion kernel shares: over jobs, and over a job's tiles or items.
#pragma once

#include "cuda/convert/device/job.h"
#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/ptx/shared.cuh"

#define SMM_DEVICE static __device__ __forceinline__

constexpr uint32_t smm_all_lanes = 0xFFFFFFFF;

/// One thread's two chunks.
struct smm_place {
    int32_t group;
    int32_t row;  ///< The first of the two, so even.
    uint32_t k;
    int32_t rows;      ///< How many of them there are to write: 0, 1 or 2.
    int32_t elements;  ///< How many of each chunk's lie below K; 0 if `rows` is.
    bool starts_tile;
    const char *source;  ///< Of the first row's chunk, as is the next.
    char *target;
};

/// Hides a value from the optimiser, which would otherwise keep all that is derived from it in registers.
SMM_DEVICE int64_t smm_opaque(int64_t value) {
    asm volatile("" : "+l"(value));
    return value;
}

SMM_DEVICE uint32_t smm_divide(uint32_t value, const smm_divisor &divisor) {
    return (__umulhi(value, divisor.multiplier) + value) >> divisor.shift;
}

/// Waits for earlier kernels, and says whether this block has the launch's first job. Kernels branch on that rather
/// than index the jobs, so that each field is an operand of the instructions that use it and costs no load.
SMM_DEVICE bool smm_start_block(const smm_convert_params &params) {
    smm_grid_launch_dependents();
    smm_grid_dependency_wait();
    return blockIdx.x < params.jobs[0].blocks;
}

/// Calls `work` with this block's job.
template <class Work>
SMM_DEVICE void smm_run_either_job(const smm_convert_params &params, Work work) {
    if (smm_start_block(params)) {
        work(params.jobs[0]);
    } else {
        work(params.jobs[1]);
    }
}

/// A copy of a job for which smm_is_plain() holds, with what that implies as constants that the compiler can fold.
SMM_DEVICE smm_convert_job smm_as_plain(const smm_convert_job &job) {
    smm_convert_job plain = job;
    smm_conversion &conversion = plain.conversion;
    conversion.grouping = conversion.grouping == SMM_GROUPING_MASKED ? SMM_GROUPING_MASKED : SMM_GROUPING_BATCHED;
    conversion.from.layout.row_order = SMM_ROWS_IN_ORDER;
    conversion.to.layout.k_stride = 1;
    __builtin_assume(conversion.from.layout.scales.layout != SMM_SCALES_TILED_128X4_PER_GROUP);
    return plain;
}

/// For kernels that never share a launch. A plain job with an aligned source gets a copy of `work` with few branches.
template <class Work>
SMM_DEVICE void smm_run_only_job(const smm_convert_params &params, Work work) {
    smm_grid_launch_dependents();
    const smm_convert_job &job = params.jobs[0];
    const bool is_common = smm_is_plain(&job.conversion) && job.access == SMM_ACCESS_ALIGNED;
    smm_grid_dependency_wait();
    if (is_common) {
        smm_convert_job common = smm_as_plain(job);
        common.access = SMM_ACCESS_ALIGNED;
        common.conversion.from.layout.k_stride = 1;
        work(common);
    } else {
        work(job);
    }
}

SMM_DEVICE char *smm_chunk_address(const smm_side &side, const smm_byte_strides &strides, const smm_place &place,
                                   uint32_t chunk) {
    const uint32_t row = smm_stored_row(side.layout.row_order, place.row);
    return static_cast<char *>(side.data) +
           (uint32_t(place.group) * strides.group + row * strides.row + chunk * strides.chunk);
}

/// Calls `work(place)` at each step of this block's tiles that have a row. All the block's threads call it together.
template <int Elements, class Work>
SMM_DEVICE void smm_for_each_tile(const smm_convert_job &job, Work work) {
#pragma unroll 1
    for (uint32_t tile = blockIdx.x - job.first_block; tile < job.tiles; tile += job.blocks) {
        const uint32_t band = smm_divide(tile, job.k_tiles);
        const uint32_t group = smm_divide(band, job.row_tiles);
        const uint32_t first_row = (band - group * job.row_tiles.value) * job.tile_rows;
        const uint32_t rows = smm_rows_of(&job.conversion, group);
        if (first_row >= rows) {
            const uint32_t last_of_group = (group + 1) * job.row_tiles.value * job.k_tiles.value - 1;
            tile += (last_of_group - tile) / job.blocks * job.blocks;
            continue;
        }
        const uint32_t pair = threadIdx.x >> job.width_shift;
        const uint32_t first_step = (tile - band * job.k_tiles.value) * job.steps;
        const uint32_t chunk = ((first_step - pair) << job.width_shift) + threadIdx.x;
        smm_place place = {.group = int32_t(group), .row = int32_t(first_row + 2 * pair), .k = chunk * Elements};
        place.rows = smm_clamp_count(rows - place.row, 2);
        place.starts_tile = true;
        place.source = smm_chunk_address(job.conversion.from, job.source, place, chunk);
        place.target = smm_chunk_address(job.conversion.to, job.target, place, chunk);
        // The place moves by increments: what does not change in a loop, ptxas tends to work out again in each turn.
#pragma unroll 1
        for (uint32_t steps = min(job.steps, job.band_steps - first_step); steps > 0; steps--) {
            place.rows = place.k < job.written_k ? place.rows : 0;
            place.elements = place.rows ? smm_clamp_count(job.conversion.k - place.k, Elements) : 0;
            work(place);
            place.starts_tile = false;
            place.k += job.step_k;
            place.source += job.source.step;
            place.target += job.target.step;
        }
    }
}

/// Fetches into L2 what a later tile will read. A block that stops at barriers has too few loads in flight without.
SMM_DEVICE void smm_look_ahead(const smm_convert_job &job, const smm_place &place) {
    if (place.elements != 0 && place.source < job.lookahead_end) {
        const char *first = place.source + smm_opaque(job.lookahead);
        smm_prefetch_l2(first);
        smm_prefetch_l2(first + job.source.pair);
    }
}

template <class Work>
SMM_DEVICE void smm_for_each_item(const smm_convert_job &job, Work work) {
    const int64_t step = int64_t{job.blocks} * blockDim.x;
#pragma unroll 1
    for (int64_t item = int64_t{blockIdx.x - job.first_block} * blockDim.x + threadIdx.x; item < job.items;
         item += step) {
        work(item);
    }
}
