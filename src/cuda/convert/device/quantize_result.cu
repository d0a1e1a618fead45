// The post-pass that quantises a product's f32 result, for kernels that cannot do so themselves.
//
// It walks the product's own schedule, so it touches the rows that the product wrote and no others. A warp takes a
// tile of a few rows by one block of scales, and each lane four neighbouring columns of those rows.
#include "core/scaling.h"
#include "cuda/convert/device/quantize_result.h"
#include "cuda/device/encode.cuh"
#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/scheduler.cuh"

constexpr int kLaneColumns = SMM_D_SCALE_BLOCK / 32;
static_assert(kLaneColumns == 4, "a lane reads one float4, and writes one word");

/// A whole warp calls it, for up to SMM_RESULT_TILE_ROWS rows.
static __device__ __forceinline__ void quantize_rows(const smm_result_params &params, int group, int64_t first,
                                                     int rows, int block) {
    const int64_t column = int64_t{block} * SMM_D_SCALE_BLOCK + smm_lane() * kLaneColumns;
    const int64_t count = params.columns - column;
    const float *source = params.source + group * params.source_group_stride + column;
    float4 loaded[SMM_RESULT_TILE_ROWS] = {};
#pragma unroll
    for (int r = 0; r < SMM_RESULT_TILE_ROWS; r++) {
        if (r < rows && count > 0) {
            loaded[r] = __ldcg(reinterpret_cast<const float4 *>(source + (first + r) * params.source_row_stride));
        }
    }
    const smm_matrix &d = params.d_layout;
    const smm_scales &scales = params.scales_layout;
    // Naming the choices lets the compiler drop the code of all others.
    const smm_scaling scaling = smm_scaling_of_result(d.type == SMM_TYPE_E4M3 ? SMM_TYPE_E4M3 : SMM_TYPE_E5M2,
                                                      params.rule == SMM_SCALE_AMAX ? SMM_SCALE_AMAX : SMM_SCALE_POW2);
#pragma unroll
    for (int r = 0; r < SMM_RESULT_TILE_ROWS; r++) {
        if (r >= rows) {
            break;
        }
        float x[kLaneColumns] = {loaded[r].x, loaded[r].y, loaded[r].z, loaded[r].w};
        uint32_t amax = 0;
#pragma unroll
        for (int i = 0; i < kLaneColumns; i++) {
            amax = i < count ? smm_amax_with(amax, x[i], false) : amax;
        }
        const smm_block_scale scale = smm_find_scale(&scaling, __reduce_max_sync(kAllLanes, amax), 1.0F);
#pragma unroll
        for (float &value : x) {
            value = __fmul_rn(value, scale.factor);
        }
        const uint32_t word =
            d.type == SMM_TYPE_E4M3 ? smm_encode_word<SMM_TYPE_E4M3>(x) : smm_encode_word<SMM_TYPE_E5M2>(x);
        uint8_t *target = params.d + group * d.group_stride + (first + r) * d.row_stride + column * d.column_stride;
        if (params.stores_words && count >= kLaneColumns) {
            *reinterpret_cast<uint32_t *>(target) = word;
        } else {
            for (int i = 0; i < kLaneColumns && i < count; i++) {
                target[i * d.column_stride] = static_cast<uint8_t>(word >> 8 * i);
            }
        }
        if (smm_lane() == 0) {
            params.scales[group * scales.group_stride + (first + r) * scales.row_stride + block * scales.k_stride] =
                scale.code;
        }
    }
}

extern "C" __global__ void __launch_bounds__(SMM_RESULT_THREADS, 2)
    SMM_KERNEL_NAME(const __grid_constant__ smm_result_params params) {
    smm_grid_launch_dependents();
    smm_grid_dependency_wait();
    const uint32_t warps = gridDim.x * (SMM_RESULT_THREADS / 32);
    const uint32_t warp = blockIdx.x * (SMM_RESULT_THREADS / 32) + threadIdx.x / 32;
    TileScheduler<SMM_RESULT_TILE_ROWS> scheduler(params.schedule);
    smm_tile tile;
    for (uint32_t index = warp; scheduler.find(index, tile); index += warps) {
        quantize_rows(params, tile.group, tile.row, tile.rows, tile.column_tile);
    }
    if (params.zero_unused_rows) {
        scheduler.for_each_unused_range([&](uint32_t begin, uint32_t end) {
            for (uint32_t row = begin + warp; row < end; row += warps) {
                for (int block = 0; block < params.schedule.column_tiles; block++) {
                    quantize_rows(params, 0, row, 1, block);
                }
            }
        });
    }
}
