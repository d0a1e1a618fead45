// The ring of stages that cp.async fills while the warps multiply.
//
//   each turn:  wait for the oldest stage -> barrier -> refill the stage read last turn, and multiply this one
#pragma once

#include "cuda/portable/device/loader.cuh"

/// Calls `multiply(stage, turn, refill)`, which calls `refill` once the tensor cores have work to be getting on with.
template <typename Loader, typename Multiply>
static __device__ __forceinline__ void smm_for_each_turn(const Loader &loader, const Work &work, Multiply multiply) {
    const uint32_t ring = smm_shared_address(smm_shared);
    const uint32_t first = work.first_step << loader.remainders();
    const uint32_t end = work.end_step << loader.remainders();
    const uint32_t whole_end = min(loader.whole_steps() << loader.remainders(), end);
#pragma unroll 1
    for (uint32_t i = 0; i < kStages - 1; i++) {
        loader.template copy<false>(ring + i * kStageBytes, first + i, first + i < end);
        smm_cp_async_commit_group();
    }
    uint32_t stage = 0;
    uint32_t free_stage = (kStages - 1) * kStageBytes;
#pragma unroll 1
    for (uint32_t turn = first; turn < end; turn++) {
        smm_cp_async_wait_group<kStages - 2>();
        __syncthreads();
        const uint32_t ahead = turn + kStages - 1;
        if (ahead >= whole_end && ahead < end) {
            loader.template copy<false>(ring + free_stage, ahead, true);
        }
        const auto refill = [&] {
            loader.template copy<true>(ring + free_stage, ahead, ahead < whole_end);
            smm_cp_async_commit_group();
        };
        // With few rows the copies set the pace, and with two stages they have only this turn: either way they go
        // first.
        if constexpr (kFragmentsM == 2 || kStages == 2) {
            refill();
            multiply(stage, turn, [] {});
        } else {
            multiply(stage, turn, refill);
        }
        free_stage = stage;
        stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    }
}
