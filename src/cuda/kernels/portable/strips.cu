// The portable GEMM for two FP8 operands and many rows, where a tile has one scale of B for each step. A warp owns a
// strip: 32 rows of B by all the tile's rows of A. The build sets SMM_KIND and SMM_TILE_M.
//
//   each step:  wait for its stage -> barrier -> widen the strip's B -> multiply, scale and refill, 16 rows at a time
//
// Every instruction delays an mma, so the design is the one with the fewest. B is widened once, and stays in registers
// for the step. A is widened as it passes, or beforehand by widen.cu. Two blocks share an SM and fill each other's
// waits. Here A takes the 16-row side of the mma, so that a lane ends with whole runs of D and stores them itself.
//
// Numerics: those of fp8.cu, to the bit. Each mma takes the same elements of K in the same places.
// Assumes (checked by the plan): A and B are K-major, with rows aligned to 16 bytes; a tile's rows of B are neighbours.

#include "cuda/kernels/portable/loader.cuh"

constexpr bool kWidened = kKind == SMM_PORTABLE_FP8_WIDENED;
constexpr int kBands = kTileM / 16;
constexpr int kRuns = 2 * kBands;

// A stage is made of lines, each the width of all banks. A widened row takes a line in each of two panels.
constexpr int kLineBytes = 128;
constexpr int kPanels = kABytes / kLineBytes;
constexpr int kPanelBytes = kTileM * kLineBytes;
constexpr int kPassLines = kThreads / 8;
constexpr int kStageTileScale = kStageAScales + kTileM * 4;
static_assert(kStages == 2 && kTileM % 16 == 0 && kTileM <= kThreads && kThreads == 4 * kWarpN);

// The loads of A under way: a whole band, unless A is widened. Before sm_89, widening needs some of their registers.
#if __CUDA_ARCH__ >= 890
constexpr int kAhead = 4;
#else
constexpr int kAhead = 2;
#endif

/// Run r of a lane is in row 8r + lane / 4 of the tile.
using Runs = float[kRuns][kRunColumns];

/// The warp's first row of B, within the tile.
static __device__ __forceinline__ uint32_t strip_row() {
    return threadIdx.x / 32 * kWarpN;
}

/// The offset of a line's chunk. Chunks trade places so that the lines read together use all banks.
static __device__ __forceinline__ uint32_t chunk_offset(uint32_t line, uint32_t chunk) {
    return line * kLineBytes + (chunk ^ line % 8) * 16;
}

/// A tile's part of an operand, from the first step of its share of K.
template <bool kIsA>
struct alignas(16) Source {
    static constexpr int kElementBytes = kIsA ? kPanels : 1;

    const char *data;
    uint32_t row_stride;
    int32_t rows;

    static __device__ __forceinline__ Source at(const char *data, OperandPlace place, int row, int rows, int k) {
        return {data + (place.first + row * place.row_stride + k) * kElementBytes,
                static_cast<uint32_t>(place.row_stride * kElementBytes), rows};
    }

    /// The row in a line. B's are so placed that a lane's columns in four fragments of eight lines make one run.
    static __device__ __forceinline__ int row_in(uint32_t line) {
        return static_cast<int>(kIsA ? line : line / 32 * 32 + line % 8 / 2 * 8 + line % 32 / 8 * 2 + line % 2);
    }

    /// Starts copying a step that begins `k_left` before the end. With kWhole it does nothing for a short one. Bytes
    /// past the end of K become zeros. Rows that do not exist are left as they were: they reach no stored sum.
    template <bool kWhole>
    __device__ __forceinline__ void copy(uint32_t stage, uint32_t step, int k_left) const {
        const uint32_t line = threadIdx.x / 8;
        const uint32_t chunk = threadIdx.x % 8;
        const uint32_t target = stage + (kIsA ? kStageA : kStageB) + chunk_offset(line, chunk);
        const char *first = smm_mad_wide(row_in(line), row_stride, data + (step * kStepK * kElementBytes + chunk * 16));
        const int rows_left = !kWhole || k_left >= kStepK ? rows - row_in(line) : 0;
        // Widened rows are padded to whole steps.
        const int bytes = kWhole || kElementBytes > 1 ? 16 : min(max(k_left - static_cast<int>(chunk * 16), 0), 16);
#pragma unroll
        for (int pass = 0; pass < (kIsA ? kTileM : kTileN) / kPassLines; pass++) {
            const int row = row_in(pass * kPassLines);
            const char *source = pass == 0 ? first : smm_mad_wide(row, row_stride, first);
#pragma unroll
            for (int panel = 0; panel < kElementBytes; panel++) {
                smm_cp_async_chunk(target + pass * kPassLines * kLineBytes + panel * kPanelBytes,
                                   source + panel * kLineBytes, bytes, row < rows_left);
            }
        }
    }
};

struct Sources {
    Source<true> a;
    Source<false> b;
    const char *b_scales;

    /// Starts copying a step that begins `k_left` before the end: its scales, and its elements if K fills it.
    __device__ __forceinline__ void copy(const smm_portable_params &params, const char *a_scales, uint32_t stage,
                                         uint32_t step, int k_left) const {
        const char *of_a = smm_mad_wide(4 * step, static_cast<uint32_t>(params.a.layout.scales.k_stride), a_scales);
        const char *of_b = smm_mad_wide(4 * step, static_cast<uint32_t>(params.b.layout.scales.k_stride), b_scales);
        smm_cp_async_word_if(k_left > 0 && (kTileM == kThreads || threadIdx.x < kTileM),
                             stage + kStageAScales + threadIdx.x * 4, of_a);
        smm_cp_async_word_if(k_left > 0 && threadIdx.x == 0, stage + kStageTileScale, of_b);
        b.copy<true>(stage, step, k_left);
        a.copy<true>(stage, step, k_left);
    }

    /// Starts copying the elements that copy() leaves. That takes many more instructions, so it has a branch.
    __device__ __forceinline__ void copy_if_short(uint32_t stage, uint32_t step, int k_left) const {
        if (k_left > 0 && k_left < kStepK) {
            b.copy<false>(stage, step, k_left);
            a.copy<false>(stage, step, k_left);
        }
    }
};

/// What all threads need to know of a tile.
struct Job {
    Sources sources;
    Work work;
    int32_t k_size;  ///< Of the share.
    bool exists;

    __device__ __forceinline__ void aim(const smm_portable_params &params) {
        const smm_tile &tile = work.tile;
        const smm_grouping grouping = params.schedule.grouping;
        const int column = tile.column_tile * kTileN;
        work.take_share((tile.k_size + kStepK - 1) / kStepK, params.splits);
        const int k = static_cast<int>(work.first_step) * kStepK;
        k_size = min(static_cast<int>(work.end_step) * kStepK, tile.k_size) - k;
        sources.a = Source<true>::at(params.a.data, {params.a, grouping, tile}, tile.row, tile.rows, k);
        sources.b = Source<false>::at(params.b.data, {params.b, grouping, tile}, column, params.epilogue.n - column, k);
        sources.b_scales = first_scale(params.b, column);
    }

    __device__ __forceinline__ const char *first_scale(const smm_portable_operand &operand, uint32_t row) const {
        StepScales scales;
        scales.aim(operand, work.tile, row);
        return reinterpret_cast<const char *>(scales.first + work.first_step * scales.stride);
    }

    /// Where this thread's scale of A is for the first step. Word 2g + h of a band's scales is for row 8h + g, so that
    /// a lane reads its two together.
    __device__ __forceinline__ const char *a_scales(const smm_portable_params &params) const {
        const int word = static_cast<int>(threadIdx.x);
        return first_scale(params.a, smm_a_row(work.tile, word / 16 * 16 + word % 2 * 8 + word % 16 / 2));
    }
};

/// The walk over tiles lives in shared memory, after the stages, because the loop leaves no registers for it.
struct Walk {
    // By round. While slow warps still store one tile, another may already look for the one after the next.
    Job jobs[3];
    TileScheduler<kTileM>::Bookmark bookmarks[32];  // By lane.

    /// One warp calls it. Others see the result after a barrier.
    __device__ __forceinline__ void find(const smm_portable_params &params, uint32_t round) {
        const uint32_t index = smm_tile_of_round(blockIdx.x, gridDim.x, round);
        const uint32_t tile = smm_quotient(index, params.splits);
        TileScheduler<kTileM> scheduler(params.schedule);
        if (round > 0) {
            scheduler.resume(bookmarks[smm_lane()]);
        }
        Job job = {.work = {.share = index - tile * params.splits}};
        job.exists = scheduler.find(tile, job.work.tile);
        job.aim(params);
        bookmarks[smm_lane()] = scheduler.bookmark();
        if (smm_lane() == 0) {
            jobs[round % 3] = job;
        }
    }
};
static_assert(kStages * kStageBytes + sizeof(Walk) <= kGeometry.shared_bytes);

/// Chunk 2 * `pair` of eight lines and of the next eight, and then the next chunk of both.
static __device__ __forceinline__ void load_words(uint32_t lines, int pair, uint32_t (&words)[4]) {
    smm_ldmatrix_x4(lines + (chunk_offset(smm_lane() % 16, smm_lane() / 16) ^ pair * 32), words);
}

/// One load of A: a band's elements for kSlices slices of K. A step's loads are numbered band after band.
struct ALoad {
    static constexpr int kSlices = 2 / kPanels;
    static constexpr int kInBand = 4 * kPanels;

    uint32_t words[4];

    __device__ __forceinline__ void start(uint32_t stage, int index) {
        const int band = index / kInBand;
        load_words(stage + kStageA + index % kInBand / 4 * kPanelBytes + band * 16 * kLineBytes, index % 4, words);
    }

    template <smm_type kA>
    __device__ __forceinline__ void fragment(int slice, uint32_t (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            a[i] = kWidened ? words[i] : smm_widen_fp8<kA>(words[2 * slice + i % 2], i / 2);
        }
    }
};

template <smm_type kA, smm_type kB>
static __device__ __forceinline__ void multiply_steps(const smm_portable_params &params, const Job &job,
                                                      const char *a_scales, Runs &runs) {
    constexpr int kPairs = kStepK / 32;
    constexpr int kFragments = kWarpN / 8;
    const uint32_t ring = smm_shared_address(smm_shared);
    const uint32_t strip = smm_uniform(strip_row());
    const int rows = smm_uniform(job.work.tile.rows);
    int k_left = smm_uniform(job.k_size);
    uint32_t stage = 0;
#pragma unroll 1
    for (uint32_t ahead = 1; k_left > 0; ahead++, stage = kStageBytes - stage) {
        const uint32_t free_stage = ring + kStageBytes - stage;
        k_left -= kStepK;
        const Sources sources = job.sources;
        smm_cp_async_wait_all();
        __syncthreads();
        sources.copy_if_short(free_stage, ahead, k_left);
        const float b_scale = smm_shared_at<float>(stage + kStageTileScale);
        uint32_t packed[2 * kPairs][4];
#pragma unroll
        for (int i = 0; i < 2 * kPairs; i++) {
            load_words(ring + stage + kStageB + (strip + i % 2 * 16) * kLineBytes, i / 2, packed[i]);
        }
        ALoad loads[kAhead + 1];
#pragma unroll
        for (int i = 0; i < kAhead; i++) {
            loads[i].start(ring + stage, i);
        }
        // Only now, while B is still packed, are there registers for the addresses.
        sources.copy(params, a_scales, free_stage, ahead, k_left);
        uint32_t b[2 * kPairs][kFragments][2];
#pragma unroll
        for (int i = 0; i < 2 * kPairs; i++) {
#pragma unroll
            for (int j = 0; j < 8; j++) {
                b[i / 2 * 2 + j / 4][i % 2 * 2 + j / 2 % 2][j % 2] = smm_widen_fp8<kB>(packed[i][j / 2], j % 2);
            }
        }
#pragma unroll
        for (int band = 0; band < kBands; band++) {
            // The branch pays even in whole tiles. Without it, ptxas puts off scaling the sums of several bands, and
            // has no registers left to load ahead.
            if (band > 0 && 16 * band >= rows) {
                break;
            }
            float partial[kFragments][4] = {};
#pragma unroll
            for (int slice = 0; slice < 2 * kPairs; slice++) {
                const int load = band * ALoad::kInBand + slice / ALoad::kSlices;
                if (slice % ALoad::kSlices == 0 && load + kAhead < kBands * ALoad::kInBand) {
                    loads[(load + kAhead) % (kAhead + 1)].start(ring + stage, load + kAhead);
                }
                uint32_t a[4];
                loads[load % (kAhead + 1)].fragment<kA>(slice % ALoad::kSlices, a);
#pragma unroll
                for (int n = 0; n < kFragments; n++) {
                    smm_mma<SMM_TYPE_F16>(partial[n], a, b[slice][n]);
                }
            }
            const float2 scales = smm_shared_at<float2>(stage + kStageAScales + band * 64 + smm_lane() / 4 * 8);
#pragma unroll
            for (int i = 0; i < 4 * kFragments; i++) {
                float &sum = runs[2 * band + i / 2 % 2][i / 4 * 2 + i % 2];
                sum = fmaf(partial[i / 4][i % 4], b_scale * (i % 4 < 2 ? scales.x : scales.y), sum);
            }
        }
    }
}

/// May use the second stage.
static __device__ __forceinline__ void finish(const smm_portable_params &params, const Work &work, Runs &runs) {
    const smm_epilogue &epilogue = params.epilogue;
    const int group = work.tile.group;
    const int row = work.tile.row + smm_lane() / 4;
    const int column = work.tile.column_tile * kTileN + static_cast<int>(strip_row()) + smm_lane() % 4 * kRunColumns;
    const int rows = column < epilogue.n ? work.tile.rows - smm_lane() / 4 : 0;
    const float factor = smm_group_factor_product(epilogue, group);
    if (params.splits > 1) {
        const int64_t pitch = int64_t{params.schedule.column_tiles} * kTileN;
        const int64_t line = (int64_t{work.share} * params.schedule.groups + group) * params.schedule.m + row;
        float *corner = params.partials + line * pitch + column;
#pragma unroll
        for (int run = 0; run < kRuns; run++, corner += 8 * pitch) {
            const float *x = runs[run];
            if (8 * run < rows) {
                reinterpret_cast<float4 *>(corner)[0] = {x[0], x[1], x[2], x[3]};
                reinterpret_cast<float4 *>(corner)[1] = {x[4], x[5], x[6], x[7]};
            }
        }
    } else if (epilogue.is_simple && epilogue.only_factors) {
        // SimpleEpilogue would put its code for activations between the runs, and jumping it misses the cache.
        const smm_matrix &d = epilogue.d_layout;
        uint16_t *corner = static_cast<uint16_t *>(epilogue.d) + group * d.group_stride + row * d.row_stride + column;
        smm_with_type<SMM_TYPE_BF16, SMM_TYPE_F16>(d.type, [&]<smm_type kType>() {
#pragma unroll
            for (int run = 0; run < kRuns; run++, corner += 8 * d.row_stride) {
                uint32_t words[kRunColumns / 2];
                smm_for_run(runs[run], [factor](float v) { return __fmul_rn(v, factor); });
                smm_round_run_to_16bit(kType, runs[run], words);
                smm_store_global_if(8 * run < rows, corner, {words[0], words[1], words[2], words[3]});
            }
        });
    } else {
        // The general epilogue is too long to unroll, and a loop cannot index registers. So each thread passes its own
        // runs through shared memory, as many at a time as a stage holds.
        constexpr int kHeld = kRuns / 2;
        static_assert(kHeld * kThreads * sizeof runs[0] <= kStageAScales);
        float4 *held = &smm_shared_at<float4>(kStageBytes) + threadIdx.x;
#pragma unroll 1
        for (int run = 0; 8 * run < rows; run++) {
#pragma unroll
            for (int i = 0; i < 2 * kRuns; i++) {
                const float *x = runs[i / 2] + i % 2 * 4;
                if (run == i / 2 / kHeld * kHeld) {
                    held[i % (2 * kHeld) * kThreads] = {x[0], x[1], x[2], x[3]};
                }
            }
            const float4 low = held[run % kHeld * 2 * kThreads];
            const float4 high = held[(run % kHeld * 2 + 1) * kThreads];
            float x[kRunColumns] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            smm_finish_run(epilogue, group, row + 8 * run, column, factor, x);
        }
    }
}

/// The warps take turns, since each has a scheduler of the SM to itself.
static __device__ __forceinline__ bool warp_finds(uint32_t round) {
    return smm_uniform(threadIdx.x / 32) == round % (kThreads / 32);
}

extern "C" __global__ void __launch_bounds__(kThreads, kGeometry.blocks_by_registers)
    SMM_KERNEL_NAME(const __grid_constant__ smm_portable_params params) {
    Walk &walk = smm_shared_at<Walk>(kStages * kStageBytes);
    if (warp_finds(0)) {
        if (!smm_grouping_is_static(params.schedule.grouping)) {
            smm_grid_dependency_wait();
        }
        walk.find(params, 0);
    }
    smm_grid_dependency_wait();
    Runs runs = {};
    // A tile's first copies start before the tile before it is stored, which hides their latency.
    for (uint32_t round = 0;; round++) {
        __syncthreads();
        const Job &job = walk.jobs[round % 3];
        const bool found = smm_uniform(job.exists);
        const char *a_scales = job.a_scales(params);
        if (found) {
            const uint32_t ring = smm_shared_address(smm_shared);
            const Sources sources = job.sources;
            const int k_size = job.k_size;
            sources.copy(params, a_scales, ring, 0, k_size);
            sources.copy_if_short(ring, 0, k_size);
        }
        if (round > 0) {
            smm_grid_launch_dependents();
            finish(params, walk.jobs[(round - 1) % 3].work, runs);
        }
        if (!found) {
            break;
        }
        if (warp_finds(round + 1)) {
            walk.find(params, round + 1);
        }
#pragma unroll
        for (auto &run : runs) {
            smm_for_run(run, [](float) { return 0.0F; });
        }
        smm_with_type<SMM_TYPE_E4M3, SMM_TYPE_E5M2>(params.b.layout.type, [&]<smm_type kB>() {
            if constexpr (kWidened) {
                multiply_steps<SMM_TYPE_F16, kB>(params, job, a_scales, runs);
            } else {
                smm_with_type<SMM_TYPE_E4M3, SMM_TYPE_E5M2>(
                    params.a.layout.type, [&]<smm_type kA>() { multiply_steps<kA, kB>(params, job, a_scales, runs); });
            }
        });
    }
    TileScheduler<kTileM> scheduler(params.schedule);
    scheduler.resume(walk.bookmarks[smm_lane()]);
    smm_zero_unused_rows(params, scheduler);
}
