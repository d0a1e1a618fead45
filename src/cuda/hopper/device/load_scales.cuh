// The warp that copies scales. It goes round the stage ring beside the operand warp, so that a full stage has its
// scales.
#pragma once

#include <type_traits>

#include "cuda/device/ptx/grid.cuh"
#include "cuda/hopper/device/group_scales.cuh"
#include "cuda/hopper/device/load_byte_scales.cuh"
#include "cuda/hopper/device/load_float_scales.cuh"

/// An operand with no scales is never copied, and finds these. All the consumers' threads call it, during set-up.
static __device__ __forceinline__ void smm_fill_unit_scales(const smm_hopper_params &params) {
    const auto fill = [](auto &slots) {
        for (uint32_t i = threadIdx.x; i < sizeof slots / sizeof(float4); i += kConsumerThreads) {
            reinterpret_cast<float4 *>(slots)[i] = {1, 1, 1, 1};
        }
    };
    if (kAScaleEntries > 0 && params.a_scales.data == nullptr) {
        fill(smm_shared().a_scales);
    }
    if (params.b_scales.data == nullptr) {
        fill(smm_shared().b_scales);
    }
}

using TileScales = std::conditional_t<
    kInGroups, GroupPrefetcher,
    std::conditional_t<kByteScales, ByteScales, std::conditional_t<kScalesInStages, ScalesOfA, FloatScales>>>;

static __device__ __forceinline__ void smm_load_scales(const smm_hopper_params &params) {
    StageRing stages;
    ScaleRing ring(params, 0);
    for (WorkRing works;;) {
        const Work work = smm_read_work(works);
        works.release();
        if (work.rows == 0) {
            break;
        }
        const TileScales scales(params, work);
        ring.start(work);
        smm_grid_dependency_wait();
        scales.load(stages, ring);
    }
    smm_cp_async_wait_all();
}
