// The portable GEMM for two FP8 operands: cp.async brings packed bytes into a ring of stages, and each warp widens its
// own fragments to f16 for mma.sync. The build sets SMM_KIND and SMM_TILE_M.
//
//   each step:  wait for its stage -> barrier -> scale the sums of the step before -> refill a stage -> multiply
//
// Scaling a step late, from scales that travel with the next stage, means that no warp waits for its last mma.
//
// Numerics: tensor cores truncate, so each step starts from zero and joins the total in ordinary registers, times its
//   f32 scales. The order of a row's sums does not depend on the tile's height.
// Assumes (checked by the plan): A and B are K-major, with rows aligned to 16 bytes.

#include "cuda/portable/device/fragments.cuh"

constexpr int kParts = kSlices / 2;

/// Two slices of K, still packed. A chunk is one slice, of which a lane takes four neighbouring elements.
struct Part {
    uint32_t a[kFragmentsM / 2][4];
    uint32_t b[kFragmentsN][4];

    __device__ __forceinline__ Part(uint32_t stage, int part) {
#pragma unroll
        for (int n = 0; n < kFragmentsN; n++) {
            smm_load_b_words(stage, n, part, b[n]);
        }
        const uint32_t chunk = smm_a_chunk(smm_warp_a_row() + smm_lane() % 16, 2 * part + smm_lane() / 16);
#pragma unroll
        for (int pair = 0; pair < kFragmentsM / 2; pair++) {
            smm_ldmatrix_x4(smm_shared_address(smm_shared) + stage + chunk + 16 * pair * kABytes, a[pair]);
        }
    }
};

template <smm_type kA, smm_type kB>
static __device__ __forceinline__ void multiply_part(const Part &part, Sums &partial) {
#pragma unroll
    for (int slice = 0; slice < 2; slice++) {
        uint32_t b[kFragmentsN][4];
#pragma unroll
        for (int i = 0; i < 4 * kFragmentsN; i++) {
            b[i / 4][i % 4] = smm_widen_fp8<kB>(part.b[i / 4][2 * slice + i % 2], i / 2 % 2);
        }
#pragma unroll
        for (int m = 0; m < kFragmentsM; m++) {
            const uint32_t codes = part.a[m / 2][2 * slice + m % 2];
            const uint32_t a[2] = {smm_widen_fp8<kA>(codes, 0), smm_widen_fp8<kA>(codes, 1)};
#pragma unroll
            for (int n = 0; n < kFragmentsN; n++) {
                smm_mma<SMM_TYPE_F16>(partial[m][n], b[n], a);
            }
        }
    }
}

/// Moves `partial` to the total, times the scales in a stage. With kSharedScale, a warp's rows of B all have the same.
template <bool kSharedScale>
static __device__ __forceinline__ void promote(uint32_t stage, Sums &partial, Sums &sums) {
    float b_scales[2 * kFragmentsN];
#pragma unroll
    for (int i = 0; i < 2 * kFragmentsN; i++) {
        const int row = kSharedScale ? smm_warp_b_row() : smm_lane_b_row(i / 2, i % 2);
        b_scales[i] = smm_shared_at<float>(stage + kStageBScales + row * 4);
    }
#pragma unroll
    for (int m = 0; m < kFragmentsM; m++) {
        const float2 a_scales = smm_shared_at<float2>(stage + kStageAScales + smm_lane_a_row(m) * 4);
#pragma unroll
        for (int i = 0; i < 4 * kFragmentsN; i++) {
            const float scale = b_scales[i / 2] * (i % 2 == 0 ? a_scales.x : a_scales.y);
            sums[m][i / 4][i % 4] = fmaf(partial[m][i / 4][i % 4], scale, sums[m][i / 4][i % 4]);
            partial[m][i / 4][i % 4] = 0.0F;
        }
    }
}

template <smm_type kA, smm_type kB, bool kSharedScale>
static __device__ __forceinline__ void multiply_steps(const Loader<false> &loader, const Work &work, Sums &sums) {
    const uint32_t ring = smm_shared_address(smm_shared);
    const uint32_t whole_end = min(loader.whole_steps(), work.end_step);
    Sums partial = {};
    uint32_t stage = 0;
    uint32_t free_stage = (kStages - 1) * kStageBytes;
#pragma unroll 1
    for (uint32_t step = work.first_step;; step++) {
        smm_cp_async_wait_group<kStages - 2>();
        __syncthreads();
        promote<kSharedScale>(stage, partial, sums);
        if (step == work.end_step) {
            break;
        }
        const uint32_t ahead = step + kStages - 1;
        if (ahead == whole_end) {
            loader.copy_elements<false>(ring + free_stage, ahead, ahead < work.end_step);
        }
#pragma unroll
        for (int i = 0; i < kParts; i++) {
            multiply_part<kA, kB>(Part(stage, i), partial);
            if (i == 0) {
                loader.copy_elements<true>(ring + free_stage, ahead, ahead < whole_end);
                loader.copy_both_scales(ring + free_stage, ahead - 1, ahead <= work.end_step, true);
                smm_cp_async_commit_group();
            }
        }
        free_stage = stage;
        stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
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
#pragma unroll 1
        for (uint32_t i = 0; i < kStages - 1; i++) {
            const uint32_t stage = smm_shared_address(smm_shared) + i * kStageBytes;
            const uint32_t step = work.first_step + i;
            loader.copy_elements<false>(stage, step, step < work.end_step);
            loader.copy_both_scales(stage, step - min(i, 1U), step <= work.end_step, i > 0);
            smm_cp_async_commit_group();
        }
        if (params.shares_b_scale) {
            multiply_steps<SMM_TYPE_E4M3, SMM_TYPE_E4M3, true>(loader, work, sums);
            return;
        }
        smm_with_type<SMM_TYPES_FP8>(params.a.layout.type, [&]<smm_type kA>() {
            smm_with_type<SMM_TYPES_FP8>(params.b.layout.type,
                                         [&]<smm_type kB>() { multiply_steps<kA, kB, false>(loader, work, sums); });
        });
    });
}
