// The portable GEMM for two i8 operands, on the integer tensor cores. The build sets SMM_KIND and SMM_TILE_M.
//
// Numerics: sums are exact in s32, and are rounded to f32 once. Scales wait for the epilogue.
// Assumes (checked by the plan): A and B are K-major, with rows aligned to 16 bytes; K is too short for an overflow.

#include "cuda/portable/device/fragments.cuh"
#include "cuda/portable/device/ring.cuh"

using IntegerSums = int32_t[kFragmentsM][kFragmentsN][4];

/// 64 of K: two mma for each pair of fragments.
static __device__ __forceinline__ void multiply_half(uint32_t stage, int half, IntegerSums &sums) {
    uint32_t b[kFragmentsN][2][4];
#pragma unroll
    for (int i = 0; i < 2 * kFragmentsN; i++) {
        smm_load_b_words(stage, i / 2, 2 * half + i % 2, b[i / 2][i % 2]);
    }
#pragma unroll
    for (int m = 0; m < kFragmentsM; m++) {
        uint32_t a[4];
        smm_load_a_words(stage, m, half, a);
#pragma unroll
        for (int i = 0; i < 2 * kFragmentsN; i++) {
            const int slice = i / kFragmentsN;
            smm_mma_i8(sums[m][i % kFragmentsN], b[i % kFragmentsN][slice], a[2 * slice], a[2 * slice + 1]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, kGeometry.blocks_by_registers)
    SMM_KERNEL_NAME(const __grid_constant__ smm_portable_params params) {
    smm_for_each_tile(params, [&](Work &work, Sums &sums) {
        work.take_share((work.tile.k_size + kStepK - 1) / kStepK, params.splits);
        const Loader<false> loader(params, work.tile);
        if (params.prefetches_b) {
            loader.prefetch_b(work);
        }
        smm_grid_dependency_wait();
        IntegerSums exact = {};
        smm_for_each_turn(loader, work, [&](uint32_t stage, uint32_t, auto refill) {
            multiply_half(stage, 0, exact);
            refill();
            multiply_half(stage, 1, exact);
        });
#pragma unroll
        for (int m = 0; m < kFragmentsM; m++) {
#pragma unroll
            for (int i = 0; i < 4 * kFragmentsN; i++) {
                sums[m][i / 4][i % 4] = static_cast<float>(exact[m][i / 4][i % 4]);
            }
        }
    });
}
