// How a producer warp fetches a tile's bias and its scales for rows and columns, while the tile is being multiplied.
// The consumers then find them as f32 in shared memory, whatever their types and strides, and wait for no load.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/ptx/grid.cuh"
#include "cuda/hopper/device/decode_step.cuh"

using InputRing = Ring<&Shared::inputs>;

static __device__ __forceinline__ float smm_factor_of(const smm_hopper_params &params, const Work &work) {
    return smm_group_factor_product(params.epilogue, work.group) * kDecodingFactor;
}

/// Whether the dealer fetches the factor of a block's only tile, which then is its only input. The loads queue behind
/// TMA's, so consumers that made them would start half a microsecond late.
static __device__ __forceinline__ bool smm_hands_over_factor(const smm_hopper_params &params) {
    return kTileM <= 64 && params.only_input_is_factor;
}

static __device__ __forceinline__ void smm_hand_over_factor(const smm_hopper_params &params, const Work &work) {
    smm_grid_dependency_wait();
    if (smm_lane() == 0) {
        smm_shared().column_inputs[0].scale = smm_factor_of(params, work);
    }
    smm_arrive_for_warp(InputRing{}.full());
}

static __device__ __forceinline__ float smm_take_factor() {
    InputRing{}.wait_full();
    return smm_shared().column_inputs[0].scale;
}

/// Past the edge of D the last row or column repeats.
static __device__ __forceinline__ void smm_load_inputs(const smm_hopper_params &params, const Work &work,
                                                       InputRing &ring) {
    const smm_epilogue &epilogue = params.epilogue;
    const uint32_t lane = smm_kept(smm_lane());
    ring.wait_empty();
    if constexpr (kHasRowScales) {
        const smm_epilogue_input &input = epilogue.row_scale;
        const int first_row = smm_first_row_of_a(params, work);
        const float *scales = static_cast<const float *>(input.data) + work.group * input.group_stride;
#pragma unroll 1
        for (int row = lane; row < kTileM; row += 32) {
            float *target = &smm_shared().row_scales[row];
            if (input.data == nullptr) {
                *target = 1.0F;
            } else {
                smm_cp_async_word(smm_shared_address(target),
                                  scales + (first_row + min(row, work.rows - 1)) * input.row_stride, 4);
            }
        }
    }
    // All the loads of a batch are under way before any is awaited, or a short tile would end before they do.
    constexpr int kBatch = smm_least((kTileN + 31) / 32, 4);
    const smm_epilogue_input &column_scale = epilogue.column_scale;
    const smm_epilogue_input &bias = epilogue.bias;
#pragma unroll 1
    for (int first = lane; first < kTileN; first += 32 * kBatch) {
        const auto column_of = [&](int i) {
            return smm_true_column(epilogue.half_n, min(work.column + first + 32 * i, epilogue.n - 1));
        };
        uint32_t biases[kBatch] = {};
        if (column_scale.data != nullptr) {
            const float *scales =
                static_cast<const float *>(column_scale.data) + work.group * column_scale.group_stride;
#pragma unroll 1
            for (int i = 0; i < kBatch && first + 32 * i < kTileN; i++) {
                smm_cp_async_word(smm_shared_address(&smm_shared().column_inputs[first + 32 * i].scale),
                                  scales + column_of(i) * column_scale.column_stride, 4);
            }
        }
        if (bias.data != nullptr) {
#pragma unroll
            for (int i = 0; i < kBatch; i++) {
                biases[i] = smm_load_input(bias, work.group, 0, column_of(i));
            }
        }
        const float factor = smm_factor_of(params, work);
        smm_cp_async_wait_all();
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
            if (first + 32 * i < kTileN) {
                ColumnInputs &inputs = smm_shared().column_inputs[first + 32 * i];
                inputs = {column_scale.data != nullptr ? __fmul_rn(factor, inputs.scale) : factor,
                          bias.data != nullptr ? smm_widen(bias.type, biases[i]) : kNoBias};
            }
        }
    }
    smm_arrive_for_warp(ring.full());
    ring.advance();
}

/// For a scale warp with nothing else to do. The store warp can fetch a tile's only once it has sent the last.
static __device__ __forceinline__ void smm_load_all_inputs(const smm_hopper_params &params) {
    InputRing inputs;
    for (WorkRing works;;) {
        const Work work = smm_read_work(works);
        works.release();
        if (work.rows == 0) {
            break;
        }
        smm_grid_dependency_wait();
        smm_load_inputs(params, work, inputs);
    }
}
