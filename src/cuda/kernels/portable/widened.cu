// The kernel of strips whose A comes from widen.cu. The build sets SMM_KIND and SMM_TILE_M.
//
//   each step:  wait for its stage -> load B -> barrier -> widen B -> multiply, scale and refill, band after band
//
// Every instruction delays an mma, and a burst of copies holds up the loads of both blocks on the SM. So the copies
// need almost no arithmetic, and are spread over the first bands. A warp copies its own B, and so loads it while it
// waits for the others.
//
// Assumes (checked by the plan): B is K-major, with rows aligned to 16 bytes; a tile's rows of B are neighbours and
//   have one scale for each step.

#include "cuda/kernels/portable/walk.cuh"

// A stage of A is a column of kTileM chunks for each 8 of K. The rows that are read together are then neighbours.
constexpr int kColumnBytes = kTileM * 16;
constexpr int kBandPairs = (kBands + 1) / 2;
constexpr int kBPasses = 8;
constexpr int kEarlyBPasses = 6;  // Those that come before the first band. The rest follow it.
static_assert(kScratchBytes <= kStageAScales);

// The loads of A under way: as many as there are registers for. Before sm_89, widening needs some of those.
#if __CUDA_ARCH__ >= 890
constexpr int kAhead = kBands == 8 ? 4 : kBands == 7 ? 6 : 8;
#else
constexpr int kAhead = 2;
#endif

/// A thread's copies of A: one column, and every eighth row. It goes by pairs of bands, for which widen.cu leaves room.
struct ACopier {
    const char *source;
    uint32_t target;

    __device__ __forceinline__ ACopier(const smm_portable_params &params, const Job &job)
        : source(smm_mad_wide(threadIdx.x / 8 * 16, static_cast<uint32_t>(params.a.layout.k_stride),
                              job.a.data + threadIdx.x % 8 * 16)),
          target(smm_shared_address(smm_shared) + kStageA + threadIdx.x / 8 * kColumnBytes + threadIdx.x % 8 * 16) {}

    __device__ __forceinline__ void advance(const smm_portable_params &params, int to_next_stage) {
        source = smm_mad_wide(2 * kStepK, static_cast<uint32_t>(params.a.layout.k_stride), source);
        target += to_next_stage;
    }

    __device__ __forceinline__ void copy(int pair, int rows, bool wanted) const {
        wanted &= pair == 0 || 32 * pair < rows;
#pragma unroll
        for (int row = 32 * pair; row < min(32 * pair + 32, kTileM); row += 8) {
            smm_cp_async_chunk(target + row * 16, source + row * 16, 16, wanted);
        }
    }
};

/// A thread's copies of B: one chunk of eight neighbouring rows in its warp's strip, a row to a pass.
struct BCopier {
    const char *source;
    uint32_t row_stride;
    uint32_t target;

    /// Past the edge the first rows repeat: their sums are never stored.
    __device__ __forceinline__ explicit BCopier(const Job &job)
        : source(smm_mad_wide(first_row() < job.b.rows ? first_row() : 0, job.b.row_stride,
                              job.b.data + threadIdx.x % 8 * 16)),
          row_stride(job.b.row_stride),
          target(smm_shared_address(smm_shared) + kStageB +
                 smm_line_chunk(smm_b_row_in(first_row()), threadIdx.x % 8)) {}

    static __device__ __forceinline__ int first_row() {
        return static_cast<int>(threadIdx.x / 8 * kBPasses);
    }

    /// Whether the edge leaves each thread all its rows or none.
    static __device__ __forceinline__ bool has_whole_rows(const Job &job) {
        return min(job.b.rows, kTileN) % kBPasses == 0;
    }

    __device__ __forceinline__ void advance(int to_next_stage) {
        source += kStepK;
        target += to_next_stage;
    }

    __device__ __forceinline__ void copy(int pass, int bytes, bool wanted) const {
        // An even pass has an even line, so the next line's chunk is the neighbour of this one's.
        const uint32_t line = pass / 2 * 8 + pass % 2;
        smm_cp_async_chunk((target ^ pass % 2 * 16) + line * kLineBytes,
                           pass == 0 ? source : smm_mad_wide(pass, row_stride, source), bytes, wanted);
    }

    /// For a step that K fills, in a tile that has_whole_rows().
    __device__ __forceinline__ void copy_plain(int first_pass, int end_pass, bool wanted) const {
#pragma unroll
        for (int pass = first_pass; pass < end_pass; pass++) {
            copy(pass, 16, wanted);
        }
    }

    /// For any step, which begins `k_left` before the end. Bytes past the end become zeros.
    __device__ __forceinline__ void copy_any(const Job &job, int k_left) const {
        const int thread = smm_fresh_thread_index();
        const int bytes = min(max(k_left - thread % 8 * 16, 0), 16);
        const int rows = min(job.b.rows - thread / 8 * kBPasses, kBPasses);
#pragma unroll 1
        for (int pass = 0; pass < rows; pass++) {
            copy(pass, bytes, true);
        }
    }
};

/// A load is a band's elements for one slice of K. A step's loads are numbered band after band.
static __device__ __forceinline__ void load_a(uint32_t first, int load, uint32_t (&words)[4]) {
    smm_ldmatrix_x4(first + load % kStepSlices * 2 * kColumnBytes + load / kStepSlices * 256, words);
}

struct Loop {
    // Scales come through registers, so that one thread multiplies each row's pair for the whole block.
    const char *a_scales;
    float a_scale;
    float b_scale;

    __device__ __forceinline__ void load_scales(const smm_portable_params &params, const Job &job, uint32_t step,
                                                bool wanted) {
        smm_load_global_if(wanted, smm_scale_of_step(params.a, a_scales, step), a_scale);
        smm_load_global_if(wanted, smm_scale_of_step(params.b, job.b_scales, step), b_scale);
    }

    __device__ __forceinline__ void start(const smm_portable_params &params, const Job &job) {
        const int k_size = job.k_size;
        const int rows = job.a.rows;
        const ACopier a(params, job);
        const BCopier b(job);
        if (k_size >= kStepK && BCopier::has_whole_rows(job)) {
            b.copy_plain(0, kBPasses, true);
        } else if (k_size > 0) {
            b.copy_any(job, k_size);
        }
#pragma unroll
        for (int pair = 0; pair < kBandPairs; pair++) {
            a.copy(pair, rows, k_size > 0);
        }
        a_scales = job.a_scales(params);
        load_scales(params, job, 0, k_size > 0);
    }

    __device__ __forceinline__ void multiply(const smm_portable_params &params, const Job &job, Runs &runs) {
        smm_with_type<SMM_TYPE_E4M3, SMM_TYPE_E5M2>(params.b.layout.type,
                                                    [&]<smm_type kB>() { multiply_steps<kB>(params, job, runs); });
    }

    template <smm_type kB>
    __device__ __forceinline__ void multiply_steps(const smm_portable_params &params, const Job &job, Runs &runs) {
        const uint32_t ring = smm_shared_address(smm_shared);
        const uint32_t strip_row = smm_uniform(smm_strip_row());
        const int rows = smm_uniform(job.a.rows);
        const bool whole_rows = smm_uniform(BCopier::has_whole_rows(job));
        uint32_t a_chunk =
            smm_kept(ring + kStageBytes + kStageA + smm_lane() / 16 * kColumnBytes + smm_lane() % 16 * 16);
        uint32_t scale_pair = smm_kept(ring + kStageBytes + smm_band_scales_offset(0));
        ACopier a(params, job);
        BCopier b(job);
        a.target = smm_kept(a.target);
        b.target = smm_kept(b.target);
        int k_left = smm_uniform(job.k_size);
        uint32_t stage = 0;
#pragma unroll 1
        for (uint32_t ahead = 1; k_left > 0; ahead++, stage = kStageBytes - stage) {
            k_left -= kStepK;
            const bool plain = whole_rows && k_left >= kStepK;
            if (kTileM == kThreads || threadIdx.x < kTileM) {
                smm_shared_at<float>(stage + kStageAScales + threadIdx.x * 4) = b_scale * a_scale;
            }
            smm_cp_async_wait_all();
            __syncwarp();
            Strip strip;
            strip.load(ring + stage + kStageB + strip_row * kLineBytes);
            __syncthreads();
            // At the loop's end, these would make each band's branch wait for more of the loads under way.
            a.advance(params, kStageBytes - 2 * stage);
            b.advance(kStageBytes - 2 * stage);
            a_chunk -= kStageBytes - 2 * stage;
            scale_pair -= kStageBytes - 2 * stage;
            if (!plain && k_left > 0) {
                b.copy_any(job, k_left);
            }
            uint32_t loads[kAhead + 1][4];
#pragma unroll
            for (int i = 0; i < kAhead; i++) {
                load_a(a_chunk, i, loads[i]);
            }
            load_scales(params, job, ahead, k_left > 0);
            b.copy_plain(0, kEarlyBPasses, plain);
            a.copy(0, rows, k_left > 0);
            strip.widen<kB>();
#pragma unroll
            for (int band = 0; band < kBands; band++) {
                // The branch pays even in whole tiles. Without it, ptxas puts off scaling the sums of several bands,
                // and has no registers left to load ahead.
                if (band > 0 && 16 * band >= rows) {
                    break;
                }
                const float2 scales = smm_load_shared_pair(scale_pair + band * 64);
                BandSums sums = {};
#pragma unroll
                for (int slice = 0; slice < kStepSlices; slice++) {
                    const int load = band * kStepSlices + slice;
                    if (load + kAhead < kBands * kStepSlices) {
                        load_a(a_chunk, load + kAhead, loads[(load + kAhead) % (kAhead + 1)]);
                    }
                    strip.multiply(slice, loads[load % (kAhead + 1)], sums);
                }
                // Loads queue behind copies. Those that the next band starts with are already under way.
                b.copy_plain(kEarlyBPasses, band == 0 ? kBPasses : 0, plain);
                a.copy(band + 1, rows, k_left > 0);
                smm_add_band(band, sums, scales, runs);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(kThreads, kGeometry.blocks_by_registers)
    SMM_KERNEL_NAME(const __grid_constant__ smm_portable_params params) {
    smm_walk_tiles<Loop>(params);
}
