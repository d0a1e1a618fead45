// What the portable kernels share: the walk over tiles, where a tile's rows and scales lie, and the way out.
//
// B's rows take the 16-row side of each mma and A's rows the 8-row side, so few rows of A waste little. A warp owns 32
// rows of B and up to 64 of A. Finished sums turn round in shared memory, so that each thread stores a run of columns.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/scheduler.cuh"
#include "cuda/portable/device/params.h"
#include "cuda/portable/device/partials.cuh"

constexpr smm_portable_kind kKind = SMM_KIND;
constexpr int kTileM = SMM_TILE_M;
constexpr int kTileN = SMM_PORTABLE_TILE_N;
constexpr smm_portable_geometry kGeometry = smm_portable_geometry_of(kKind, kTileM);
constexpr int kThreads = kGeometry.threads;
constexpr int kStepK = kGeometry.step_k;
constexpr int kStages = kGeometry.stages;
constexpr int kStageBytes = kGeometry.stage_bytes;
constexpr int kWarpM = kTileM < 64 ? kTileM : 64;
constexpr int kWarpN = 32;
constexpr int kFragmentsM = kWarpM / 8;
constexpr int kFragmentsN = kWarpN / 16;

// Where the parts of a stage begin.
constexpr int kStageB = 0;
constexpr int kStageA = kStageB + kTileN * kGeometry.b_bytes;
constexpr int kStageBScales = kStageA + kTileM * kGeometry.a_bytes;
constexpr int kStageAScales = kStageBScales + kTileN * kGeometry.b_scale_bytes;

extern __shared__ __align__(128) char smm_shared[];

template <typename T>
static __device__ __forceinline__ T &smm_shared_at(uint32_t offset) {
    return *reinterpret_cast<T *>(smm_shared + offset);
}

using Sums = float[kFragmentsM][kFragmentsN][4];

/// The warp's first row of A, within the tile.
static __device__ __forceinline__ int smm_warp_a_row() {
    return kTileM == kWarpM ? 0 : static_cast<int>(threadIdx.x) / kTileN * kWarpM;
}

static __device__ __forceinline__ int smm_warp_b_row() {
    return static_cast<int>(threadIdx.x) % kTileN / kWarpN * kWarpN;
}

/// The tile's row of A in a lane's first and third sums of a fragment; the other two have the next row.
static __device__ __forceinline__ int smm_lane_a_row(int fragment) {
    return smm_warp_a_row() + 8 * fragment + smm_lane() % 4 * 2;
}

/// The tile's row of B in a lane's first two sums of a fragment (`half` 0), or in its last two.
static __device__ __forceinline__ int smm_lane_b_row(int fragment, int half) {
    return smm_warp_b_row() + 16 * fragment + 8 * half + smm_lane() / 4;
}

/// A tile, or one share of its K.
struct Work {
    smm_tile tile;
    uint32_t share;
    uint32_t first_step;
    uint32_t end_step;

    __device__ __forceinline__ void take_share(uint32_t steps, uint32_t shares) {
        first_step = smm_share_start(steps, shares, share);
        end_step = smm_share_start(steps, shares, share + 1);
    }
};

/// The stored row of B for a row of the tile. Past the edge the last row repeats: its sums are never stored.
static __device__ __forceinline__ uint32_t smm_b_row(const smm_portable_params &params, const smm_tile &tile, int row) {
    const int column = min(tile.column_tile * kTileN + row, params.epilogue.n - 1);
    return smm_stored_row(params.b.layout.row_order, smm_true_column(params.epilogue.half_n, column));
}

static __device__ __forceinline__ uint32_t smm_a_row(const smm_tile &tile, int row) {
    return tile.row + min(row, tile.rows - 1);
}

/// Where a tile's part of an operand lies, in elements: `first` is for row 0 and the tile's first column of K.
struct OperandPlace {
    int64_t first;
    int64_t row_stride;

    __device__ __forceinline__ OperandPlace(const smm_portable_operand &operand, smm_grouping grouping,
                                            const smm_tile &tile) {
        const bool packed = grouping == SMM_GROUPING_K_PACKED;
        first = tile.group * operand.layout.group_stride +
                tile.k_begin * (packed ? int64_t{operand.rows} : operand.layout.k_stride);
        row_stride = packed ? tile.k_size : operand.layout.row_stride;
    }
};

/// The offset of a stored row's scale for a block of K, in scales.
static __device__ __forceinline__ int64_t smm_tile_scale_index(const smm_portable_operand &operand,
                                                               const smm_tile &tile, uint32_t row, uint32_t k_block) {
    const smm_scales &scales = operand.layout.scales;
    const int64_t row_block = scales.layout == SMM_SCALES_TILED_128X4_PER_GROUP
                                  ? smm_padded_group_row(tile.group_row, tile.group) + row - tile.group_row
                                  : row / static_cast<uint32_t>(scales.block_rows);
    return tile.group * scales.group_stride + smm_scale_offset(&scales, operand.k_blocks, row_block, k_block);
}

/// For an operand that has zero points.
static __device__ __forceinline__ const int8_t *smm_tile_zero_point(const smm_portable_operand &operand,
                                                                    const smm_tile &tile, uint32_t row,
                                                                    uint32_t k_block) {
    const smm_matrix &layout = operand.zero_points_layout;
    return operand.zero_points +
           (tile.group * layout.group_stride + row * layout.row_stride + k_block * layout.column_stride);
}

static __device__ __forceinline__ void smm_finish_tile(const smm_portable_params &params, const Work &work,
                                                       float factor, const Sums &sums) {
    constexpr int kPitch = SMM_PORTABLE_SUMS_PITCH;
    constexpr int kRunsInRow = kTileN / kRunColumns;
    float *staged = &smm_shared_at<float>(0);
    __syncthreads();
#pragma unroll
    for (int m = 0; m < kFragmentsM; m++) {
#pragma unroll
        for (int i = 0; i < 4 * kFragmentsN; i++) {
            staged[(smm_lane_a_row(m) + i % 2) * kPitch + smm_lane_b_row(i / 4, i / 2 % 2)] = sums[m][i / 4][i % 4];
        }
    }
    __syncthreads();
    const smm_tile &tile = work.tile;
    const int in_tile = static_cast<int>(threadIdx.x) % kRunsInRow * kRunColumns;
    const int column = tile.column_tile * kTileN + in_tile;
    const int rows = column < params.epilogue.n ? tile.rows : 0;
    const auto for_runs = [&]<int kUnroll>(auto store) {
#pragma unroll kUnroll
        for (int pass = 0; pass < kTileM * kRunsInRow / kThreads; pass++) {
            const int row = static_cast<int>(threadIdx.x) / kRunsInRow + pass * (kThreads / kRunsInRow);
            const float4 *run = reinterpret_cast<const float4 *>(staged + row * kPitch + in_tile);
            float x[kRunColumns] = {run[0].x, run[0].y, run[0].z, run[0].w, run[1].x, run[1].y, run[1].z, run[1].w};
            if (row < rows) {
                store(row, x);
            }
        }
    };
    // Nothing hides the tests that the general epilogue makes for each run, so the usual cases go round them.
    const smm_epilogue &epilogue = params.epilogue;
    if (params.splits > 1) {
        const int64_t pitch = int64_t{params.schedule.column_tiles} * kTileN;
        const int64_t line = (int64_t{work.share} * params.schedule.groups + tile.group) * params.schedule.m + tile.row;
        float4 *corner = smm_partial_run(params.partials + line * pitch, column);
        for_runs.template operator()<kTileM>([&](int row, float(&x)[kRunColumns]) {
            float4 *target = corner + row * (pitch / 4);
            target[0] = {x[0], x[1], x[2], x[3]};
            target[kPartialHalves] = {x[4], x[5], x[6], x[7]};
        });
    } else if (epilogue.is_plain) {
        const smm_matrix &d = epilogue.d_layout;
        uint16_t *corner =
            static_cast<uint16_t *>(epilogue.d) + tile.group * d.group_stride + tile.row * d.row_stride + column;
        for_runs.template operator()<kTileM>([&](int row, float(&x)[kRunColumns]) {
            uint32_t words[kRunColumns / 2];
            smm_for_run(x, [factor](float v) { return __fmul_rn(v, factor); });
            smm_with_type<SMM_TYPES_16_BIT>(d.type, [&]<smm_type kType>() { smm_encode_run<kType>(x, words); });
            smm_store_words<kRunColumns / 2>(corner + row * d.row_stride, words);
        });
    } else {
        for_runs.template operator()<1>([&](int row, float(&x)[kRunColumns]) {
            smm_finish_run(epilogue, tile.group, tile.row + row, column, factor, x);
        });
    }
    __syncthreads();
}

/// Every thread calls it, once `scheduler` has run out of tiles.
static __device__ __forceinline__ void smm_zero_unused_rows(const smm_portable_params &params,
                                                            const TileScheduler<kTileM> &scheduler) {
    if (params.epilogue.zero_unused_rows) {
        const uint32_t warps = gridDim.x * (kThreads / 32);
        const uint32_t warp = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
        scheduler.for_each_unused_range(
            [&](uint32_t begin, uint32_t end) { smm_zero_rows(params.epilogue, begin, end, warp, warps); });
    }
}

/// A kernel's whole body. `multiply(work, sums)` calls smm_grid_dependency_wait() before it reads an operand, and
/// leaves no copy to shared memory under way.
template <typename Multiply>
static __device__ __forceinline__ void smm_for_each_tile(const smm_portable_params &params, Multiply multiply) {
    if (!smm_grouping_is_static(params.schedule.grouping)) {
        smm_grid_dependency_wait();
    }
    TileScheduler<kTileM> scheduler(params.schedule);
    for (uint32_t round = 0;; round++) {
        const uint32_t index = smm_tile_of_round(blockIdx.x, gridDim.x, round);
        Work work;
        work.share = index % params.splits;
        if (!scheduler.find(index / params.splits, work.tile)) {
            break;
        }
        Sums sums = {};
        multiply(work, sums);
        smm_grid_launch_dependents();
        smm_finish_tile(params, work, smm_group_factor_product(params.epilogue, work.tile.group), sums);
    }
    smm_grid_dependency_wait();
    smm_zero_unused_rows(params, scheduler);
}
