// The kernel of strips: two FP8 operands, with A widened as it passes. The build sets SMM_KIND and SMM_TILE_M.
//
//   each step:  wait for its stage -> barrier -> refill the other -> widen B -> multiply and scale, band after band
//
// Two blocks share an SM and fill each other's waits.
// Assumes (checked by the plan): A and B are K-major, with rows aligned to 16 bytes; a tile's rows of B are neighbours
//   and have one scale for each step.

#include "cuda/portable/device/walk.cuh"

constexpr int kPassLines = kThreads / 8;
constexpr int kStageTileScale = kStageAScales + kTileM * 4;
constexpr int kBandLoads = kStepSlices / 2;
static_assert(kScratchBytes <= kStageAScales);

// The loads of A under way. Before sm_89, widening needs some of their registers.
#if __CUDA_ARCH__ >= 890
constexpr int kAhead = kBandLoads;
#else
constexpr int kAhead = 2;
#endif

/// Starts copying a step that begins `k_left` before the end. With kWhole it does nothing for a short one. Bytes past
/// the end of K become zeros. Rows that do not exist are left as they were: they reach no stored sum.
template <bool kIsA, bool kWhole>
static __device__ __forceinline__ void copy_elements(const Source &source, uint32_t stage, uint32_t step, int k_left) {
    const auto row_in = [](uint32_t line) { return static_cast<int>(kIsA ? line : smm_b_row_in(line)); };
    const uint32_t line = threadIdx.x / 8;
    const uint32_t chunk = threadIdx.x % 8;
    const uint32_t target = stage + (kIsA ? kStageA : kStageB) + smm_line_chunk(line, chunk);
    const char *first = smm_mad_wide(row_in(line), source.row_stride, source.data + (step * kStepK + chunk * 16));
    const int rows_left = !kWhole || k_left >= kStepK ? source.rows - row_in(line) : 0;
    const int bytes = kWhole ? 16 : min(max(k_left - static_cast<int>(chunk * 16), 0), 16);
#pragma unroll
    for (int pass = 0; pass < (kIsA ? kTileM : kTileN) / kPassLines; pass++) {
        const int row = row_in(pass * kPassLines);
        smm_cp_async_chunk(target + pass * kPassLines * kLineBytes,
                           pass == 0 ? first : smm_mad_wide(row, source.row_stride, first), bytes, row < rows_left);
    }
}

struct Sources {
    Source a;
    Source b;
    const char *a_scales;
    const char *b_scales;

    /// Starts copying a step that begins `k_left` before the end: its scales, and its elements if K fills it.
    __device__ __forceinline__ void copy(const smm_portable_params &params, uint32_t stage, uint32_t step,
                                         int k_left) const {
        const char *of_a = smm_scale_of_step(params.a, a_scales, step);
        const char *of_b = smm_scale_of_step(params.b, b_scales, step);
        smm_cp_async_word_if(k_left > 0 && (kTileM == kThreads || threadIdx.x < kTileM),
                             stage + kStageAScales + threadIdx.x * 4, of_a);
        smm_cp_async_word_if(k_left > 0 && threadIdx.x == 0, stage + kStageTileScale, of_b);
        copy_elements<false, true>(b, stage, step, k_left);
        copy_elements<true, true>(a, stage, step, k_left);
    }

    /// Starts copying the elements that copy() leaves. That takes many more instructions, so it has a branch.
    __device__ __forceinline__ void copy_if_short(uint32_t stage, uint32_t step, int k_left) const {
        if (k_left > 0 && k_left < kStepK) {
            copy_elements<false, false>(b, stage, step, k_left);
            copy_elements<true, false>(a, stage, step, k_left);
        }
    }
};

/// A load is a band's elements for two slices of K. A step's loads are numbered band after band.
static __device__ __forceinline__ void load_a(uint32_t stage, int load, uint32_t (&words)[4]) {
    smm_load_lines(stage + kStageA + load / kBandLoads * 16 * kLineBytes, load % kBandLoads, words);
}

struct Loop {
    const char *a_scales;

    __device__ __forceinline__ void start(const smm_portable_params &params, const Job &job) {
        a_scales = job.a_scales(params);
        const uint32_t ring = smm_shared_address(smm_shared);
        const Sources sources = {job.a, job.b, a_scales, job.b_scales};
        const int k_size = job.k_size;
        sources.copy(params, ring, 0, k_size);
        sources.copy_if_short(ring, 0, k_size);
    }

    __device__ __forceinline__ void multiply(const smm_portable_params &params, const Job &job, Runs &runs) const {
        smm_with_type<SMM_TYPES_FP8>(params.b.layout.type, [&]<smm_type kB>() {
            smm_with_type<SMM_TYPES_FP8>(params.a.layout.type,
                                         [&]<smm_type kA>() { multiply_steps<kA, kB>(params, job, runs); });
        });
    }

    template <smm_type kA, smm_type kB>
    __device__ __forceinline__ void multiply_steps(const smm_portable_params &params, const Job &job,
                                                   Runs &runs) const {
        const uint32_t ring = smm_shared_address(smm_shared);
        const uint32_t strip_row = smm_uniform(smm_strip_row());
        const int rows = smm_uniform(job.work.tile.rows);
        int k_left = smm_uniform(job.k_size);
        uint32_t stage = 0;
#pragma unroll 1
        for (uint32_t ahead = 1; k_left > 0; ahead++, stage = kStageBytes - stage) {
            const uint32_t free_stage = ring + kStageBytes - stage;
            k_left -= kStepK;
            const Sources sources = {job.a, job.b, a_scales, job.b_scales};
            smm_cp_async_wait_all();
            __syncthreads();
            sources.copy_if_short(free_stage, ahead, k_left);
            const float b_scale = smm_shared_at<float>(stage + kStageTileScale);
            Strip strip;
            strip.load(ring + stage + kStageB + strip_row * kLineBytes);
            uint32_t loads[kAhead + 1][4];
#pragma unroll
            for (int i = 0; i < kAhead; i++) {
                load_a(ring + stage, i, loads[i]);
            }
            // Only now, while B is still packed, are there registers for the addresses.
            sources.copy(params, free_stage, ahead, k_left);
            strip.widen<kB>();
#pragma unroll
            for (int band = 0; band < kBands; band++) {
                // The branch pays even in whole tiles. Without it, ptxas puts off scaling the sums of several bands,
                // and has no registers left to load ahead.
                if (band > 0 && 16 * band >= rows) {
                    break;
                }
                BandSums sums = {};
#pragma unroll
                for (int slice = 0; slice < kStepSlices; slice++) {
                    const int load = band * kBandLoads + slice / 2;
                    if (slice % 2 == 0 && load + kAhead < kBands * kBandLoads) {
                        load_a(ring + stage, load + kAhead, loads[(load + kAhead) % (kAhead + 1)]);
                    }
                    uint32_t a[4];
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        a[i] = smm_widen_fp8<kA>(loads[load % (kAhead + 1)][slice % 2 * 2 + i % 2], i / 2);
                    }
                    strip.multiply(slice, a, sums);
                }
                const float2 scales = smm_shared_at<float2>(stage + smm_band_scales_offset(band));
                smm_add_band(band, sums, {b_scale * scales.x, b_scale * scales.y}, runs);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(kThreads, kGeometry.blocks_by_registers)
    SMM_KERNEL_NAME(const __grid_constant__ smm_portable_params params) {
    smm_walk_tiles<Loop>(params);
}
