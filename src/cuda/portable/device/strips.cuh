// For the kernel of strips: a warp's part of a tile, and how its sums grow and leave.
//
// A warp owns a strip: 32 rows of B by all the tile's rows of A. It widens B once a step and keeps it in registers,
// while A passes in bands of 16 rows. A takes the 16-row side of the mma, so that a lane ends with whole runs of D and
// stores them itself.
//
// Numerics: those of fp8.cu, to the bit. Each mma takes the same elements of K in the same places.
#pragma once

#include "cuda/portable/device/loader.cuh"

constexpr int kBands = kTileM / SMM_PORTABLE_BAND_ROWS;
constexpr int kRuns = 2 * kBands;
constexpr int kStepSlices = kStepK / 16;
constexpr int kStripFragments = kWarpN / 8;
constexpr int kLineBytes = 128;  // The width of all banks.
constexpr int kScratchBytes = kBands * kThreads * kRunColumns * 4;
static_assert(kStages == 2 && kTileM % 16 == 0 && kTileM <= kThreads && kThreads == 4 * kWarpN);

/// Run r of a lane is in row 8r + lane / 4 of the tile.
using Runs = float[kRuns][kRunColumns];

/// A band's sums over one step.
using BandSums = float[kStripFragments][4];

/// The warp's first row of B, within the tile.
static __device__ __forceinline__ uint32_t smm_strip_row() {
    return threadIdx.x / 32 * kWarpN;
}

/// The offset of a line's chunk. Chunks trade places so that the lines read together use all banks.
static __device__ __forceinline__ uint32_t smm_line_chunk(uint32_t line, uint32_t chunk) {
    return line * kLineBytes + (chunk ^ line % 8) * 16;
}

/// The row of B in a line, such that a lane's columns in four fragments of eight lines make one run. It is its own
/// inverse.
static __device__ __forceinline__ uint32_t smm_b_row_in(uint32_t line) {
    return line / 32 * 32 + line % 8 / 2 * 8 + line % 32 / 8 * 2 + line % 2;
}

/// Chunk 2 * `pair` of eight lines and of the next eight, and then the next chunk of both.
static __device__ __forceinline__ void smm_load_lines(uint32_t lines, int pair, uint32_t (&words)[4]) {
    smm_ldmatrix_x4(lines + (smm_line_chunk(smm_lane() % 16, smm_lane() / 16) ^ pair * 32), words);
}

/// A strip's B for one step.
struct Strip {
    uint32_t packed[kStepSlices][4];
    uint32_t fragments[kStepSlices][kStripFragments][2];

    __device__ __forceinline__ void load(uint32_t lines) {
#pragma unroll
        for (int i = 0; i < kStepSlices; i++) {
            smm_load_lines(lines + i % 2 * 16 * kLineBytes, i / 2, packed[i]);
        }
    }

    template <smm_type kType>
    __device__ __forceinline__ void widen() {
#pragma unroll
        for (int i = 0; i < kStepSlices; i++) {
#pragma unroll
            for (int j = 0; j < 8; j++) {
                fragments[i / 2 * 2 + j / 4][i % 2 * 2 + j / 2 % 2][j % 2] =
                    smm_widen_fp8<kType>(packed[i][j / 2], j % 2);
            }
        }
    }

    __device__ __forceinline__ void multiply(int slice, const uint32_t (&a)[4], BandSums &sums) const {
#pragma unroll
        for (int n = 0; n < kStripFragments; n++) {
            smm_mma<SMM_TYPE_F16>(sums[n], a, fragments[slice][n]);
        }
    }
};

/// The row whose scale this thread brings. Word 2g + h of a band's scales is for row 8h + g, so that a lane reads its
/// two together.
static __device__ __forceinline__ int smm_scale_row() {
    const int word = static_cast<int>(threadIdx.x);
    return word / 16 * 16 + word % 2 * 8 + word % 16 / 2;
}

/// Where in a stage this lane's two scales are.
static __device__ __forceinline__ uint32_t smm_band_scales_offset(int band) {
    return kStageAScales + band * 64 + smm_lane() / 4 * 8;
}

static __device__ __forceinline__ void smm_add_band(int band, const BandSums &sums, float2 scales, Runs &runs) {
#pragma unroll
    for (int i = 0; i < 4 * kStripFragments; i++) {
        float &total = runs[2 * band + i / 2 % 2][i / 4 * 2 + i % 2];
        total = fmaf(sums[i / 4][i % 4], i % 4 < 2 ? scales.x : scales.y, total);
    }
}

/// May use kScratchBytes at the start of the second stage.
static __device__ __forceinline__ void smm_finish_strip(const smm_portable_params &params, const Work &work,
                                                        Runs &runs) {
    const smm_epilogue &epilogue = params.epilogue;
    const int group = work.tile.group;
    const int row = work.tile.row + smm_lane() / 4;
    const int column =
        work.tile.column_tile * kTileN + static_cast<int>(smm_strip_row()) + smm_lane() % 4 * kRunColumns;
    const int rows = column < epilogue.n ? work.tile.rows - smm_lane() / 4 : 0;
    const float factor = smm_group_factor_product(epilogue, group);
    if (params.splits > 1) {
        const int64_t pitch = int64_t{params.schedule.column_tiles} * kTileN;
        const int64_t line = (int64_t{work.share} * params.schedule.groups + group) * params.schedule.m + row;
        float4 *corner = smm_partial_run(params.partials + line * pitch, column);
#pragma unroll
        for (int run = 0; run < kRuns; run++, corner += 8 * pitch / 4) {
            const float *x = runs[run];
            if (8 * run < rows) {
                corner[0] = {x[0], x[1], x[2], x[3]};
                corner[kPartialHalves] = {x[4], x[5], x[6], x[7]};
            }
        }
    } else if (epilogue.is_plain) {
        const smm_matrix &d = epilogue.d_layout;
        uint16_t *corner = static_cast<uint16_t *>(epilogue.d) + group * d.group_stride + row * d.row_stride + column;
        if (epilogue.has_factors) {
#pragma unroll
            for (auto &run : runs) {
                smm_for_run(run, [factor](float v) { return __fmul_rn(v, factor); });
            }
        }
        smm_with_type<SMM_TYPES_16_BIT>(d.type, [&]<smm_type kType>() {
#pragma unroll
            for (int run = 0; run < kRuns; run++, corner += 8 * d.row_stride) {
                uint32_t words[kRunColumns / 2];
                smm_encode_run<kType>(runs[run], words);
                smm_store_global_if(8 * run < rows, corner, uint4{words[0], words[1], words[2], words[3]});
            }
        });
    } else {
        // The general epilogue is too long to unroll, and a loop cannot index registers. So each thread passes its own
        // runs through shared memory, as many at a time as a stage holds.
        constexpr int kHeld = kRuns / 2;
        static_assert(kHeld * kThreads * sizeof runs[0] == kScratchBytes);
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
