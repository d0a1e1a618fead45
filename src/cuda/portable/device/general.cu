// The GEMM that takes every descriptor: any two element types, any scales, any strides, groups at any column of K.
//
// Each thread reads 16 elements of a row, one by one, and the scale that they share, and stages them as f32.
//
// Numerics: tf32 holds every element type exactly. Each step of 16 starts from zero and joins the total in ordinary
//   registers, times its two scales. Steps lie on multiples of 16 of the whole K, so none crosses a scale block.

#include "cuda/portable/device/instructions.cuh"
#include "cuda/portable/device/tiles.cuh"

constexpr int kRowBytes = kGeometry.a_bytes;

struct RowReader {
    const smm_portable_operand &operand;
    uint32_t row;
    int64_t origin;  // The element that column 0 of the whole K would be.

    __device__ __forceinline__ RowReader(const smm_portable_operand &operand, smm_grouping grouping,
                                         const smm_tile &tile, uint32_t row)
        : operand(operand), row(row) {
        const OperandPlace place(operand, grouping, tile);
        origin = place.first + row * place.row_stride - tile.k_begin * operand.layout.k_stride;
    }

    template <smm_type kType>
    __device__ __forceinline__ void stage_as(const smm_tile &tile, uint32_t k, int zero_point, uint32_t target) const {
        const auto is_inside = [&](uint32_t i) { return k + i - tile.k_begin < static_cast<uint32_t>(tile.k_size); };
        uint32_t codes[kStepK];
        int64_t index = origin + k * operand.layout.k_stride;
#pragma unroll
        for (uint32_t i = 0; i < kStepK; i++, index += operand.layout.k_stride) {
            codes[i] = is_inside(i) ? smm_load_code(kType, operand.data, index) : 0;
        }
        const auto value = [&](int i) {
            if constexpr (kType == SMM_TYPE_I8 || kType == SMM_TYPE_I4) {
                return is_inside(i) ? smm_decode(kType, codes[i]) - static_cast<float>(zero_point) : 0.0F;
            } else {
                return kType == SMM_TYPE_F16 ? smm_cvt_f32_f16(codes[i]) : smm_decode(kType, codes[i]);
            }
        };
#pragma unroll
        for (int i = 0; i < kStepK; i += 4) {
            smm_shared_at<float4>(target + 4 * i) = {value(i), value(i + 1), value(i + 2), value(i + 3)};
        }
    }

    __device__ __forceinline__ void stage(const smm_tile &tile, uint32_t k, uint32_t target,
                                          uint32_t scale_target) const {
        const smm_scales &scales = operand.layout.scales;
        float scale = 1.0F;
        int zero_point = 0;
        if (scales.type != SMM_TYPE_NONE) {
            const uint32_t k_block = k / static_cast<uint32_t>(scales.block_k);
            scale = smm_load(scales.type, operand.scales, smm_tile_scale_index(operand, tile, row, k_block));
            zero_point = operand.zero_points != nullptr ? *smm_tile_zero_point(operand, tile, row, k_block) : 0;
        }
        smm_with_type<SMM_TYPES_16_BIT | SMM_TYPES_NARROW>(
            operand.layout.type, [&]<smm_type kType>() { stage_as<kType>(tile, k, zero_point, target); });
        smm_shared_at<float>(scale_target) = scale;
    }
};

/// A lane takes four neighbouring elements of a row: two for each of the step's two mma.
static __device__ __forceinline__ void multiply_step(Sums &sums) {
    const uint32_t in_row = smm_lane() % 4 * 16;
#pragma unroll
    for (int n = 0; n < kFragmentsN; n++) {
        const uint4 upper = smm_shared_at<uint4>(kStageB + smm_lane_b_row(n, 0) * kRowBytes + in_row);
        const uint4 lower = smm_shared_at<uint4>(kStageB + smm_lane_b_row(n, 1) * kRowBytes + in_row);
#pragma unroll
        for (int m = 0; m < kFragmentsM; m++) {
            const uint4 a = smm_shared_at<uint4>(kStageA + (8 * m + smm_lane() / 4) * kRowBytes + in_row);
            float partial[4] = {};
            smm_mma<SMM_TYPE_F32>(partial, {upper.x, lower.x, upper.y, lower.y}, {a.x, a.y});
            smm_mma<SMM_TYPE_F32>(partial, {upper.z, lower.z, upper.w, lower.w}, {a.z, a.w});
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float scale = smm_shared_at<float>(kStageAScales + (smm_lane_a_row(m) + i % 2) * 4) *
                                    smm_shared_at<float>(kStageBScales + smm_lane_b_row(n, i / 2) * 4);
                sums[m][n][i] = fmaf(partial[i], scale, sums[m][n][i]);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, kGeometry.blocks_by_registers)
    SMM_KERNEL_NAME(const __grid_constant__ smm_portable_params params) {
    static_assert(kThreads == kTileN && kTileM == kWarpM);
    smm_for_each_tile(params, [&](Work &work, Sums &sums) {
        const smm_tile &tile = work.tile;
        const int row = static_cast<int>(threadIdx.x);
        const RowReader a(params.a, params.schedule.grouping, tile, smm_a_row(tile, row));
        const RowReader b(params.b, params.schedule.grouping, tile, smm_b_row(params, tile, row));
        const uint32_t first_k = tile.k_begin / kStepK * kStepK;
        const uint32_t span = tile.k_size == 0 ? 0 : tile.k_begin + tile.k_size - first_k;
        work.take_share((span + kStepK - 1) / kStepK, params.splits);
        smm_grid_dependency_wait();
#pragma unroll 1
        for (uint32_t step = work.first_step; step < work.end_step; step++) {
            const uint32_t k = first_k + step * kStepK;
            b.stage(tile, k, kStageB + row * kRowBytes, kStageBScales + row * 4);
            if (row < tile.rows) {
                a.stage(tile, k, kStageA + row * kRowBytes, kStageAScales + row * 4);
            }
            __syncthreads();
            multiply_step(sums);
            __syncthreads();
        }
    });
}
