// The way out for a D that leaves as FP8 with a scale for each 128 columns. In an unswapped tile, four neighbouring
// lanes hold all of such a block, so they find its scale, trade bytes until each has whole vectors, and store those.
#pragma once

#include "cuda/device/encode.cuh"
#include "cuda/hopper/device/epilogue_in_registers.cuh"
#include "cuda/hopper/device/find_scale.cuh"

constexpr int kBlockValues = SMM_D_SCALE_BLOCK / 4;  ///< In one lane.

/// Byte t of a lane's word goes to lane t of its four, and lands at the byte that has the sender's number.
static __device__ __forceinline__ uint32_t smm_trade_bytes(uint32_t word, uint32_t lane) {
    word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 1), (lane & 1) != 0 ? 0x3715 : 0x6240);
    return __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 2), (lane & 2) != 0 ? 0x3276 : 0x5410);
}

/// Returns the scale of a block. `vectors` receive the 16 columns from 16 * (lane % 4) in each of its halves.
/// `values` are in the order of their columns: every fourth if kGated, and otherwise two of each eight.
template <bool kGated>
static __device__ __forceinline__ float smm_quantize_block(const smm_hopper_params &params,
                                                           const float (&values)[kBlockValues], uint32_t lane,
                                                           uint32_t (&vectors)[2][4]) {
    const smm_type type = params.epilogue.d_layout.type;
    float amax = 0;
#pragma unroll
    for (const float value : values) {
        amax = smm_max_nan(amax, fabsf(value));
    }
    amax = smm_max_nan(amax, __shfl_xor_sync(kAllLanes, amax, 1));
    amax = smm_max_nan(amax, __shfl_xor_sync(kAllLanes, amax, 2));
    const float scale = smm_scale_of_amax(amax, params.d_scales.rule, type);
    const float factor = smm_factor_of_scale(scale);
    uint32_t words[2][4];
    smm_with_type<SMM_TYPES_FP8>(type, [&]<smm_type kType>() {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float for_lanes[4];
#pragma unroll
            for (int target = 0; target < 4; target++) {
                for_lanes[target] = __fmul_rn(values[i / 4 * 16 + 4 * target + i % 4], factor);
            }
            words[i / 4][i % 4] = smm_encode_word<kType>(for_lanes);
        }
    });
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const uint32_t first = smm_trade_bytes(words[i / 4][i % 4], lane);
        const uint32_t second = smm_trade_bytes(words[i / 4][i % 4 + 1], lane);
        vectors[i / 4][i % 4] = kGated ? first : __byte_perm(first, second, 0x5140);
        vectors[i / 4][i % 4 + 1] = kGated ? second : __byte_perm(first, second, 0x7362);
    }
    return scale;
}

static __device__ __forceinline__ void smm_store_codes(bool is_aligned, unsigned char *target, uint32_t (&words)[4]) {
    if (is_aligned) {
        *reinterpret_cast<uint4 *>(target) = {words[0], words[1], words[2], words[3]};
        return;
    }
#pragma unroll 1
    for (int i = 0; i < 4; i++) {
#pragma unroll
        for (int word = 0; word < 4; word++) {
            target[4 * word + i] = static_cast<unsigned char>(words[word] >> 8 * i);
        }
    }
}

/// D has whole blocks, and its columns are contiguous. With kGated the sums lie as smm_apply_gate() leaves them.
template <bool kGated>
static __device__ __forceinline__ void smm_store_quantized(const smm_hopper_params &params, const Consumer &consumer,
                                                           const Work &work, const Sums &sums) {
    constexpr int kBlocks = (kWidth >> kGated) / SMM_D_SCALE_BLOCK;
    const smm_matrix &d = params.epilogue.d_layout;
    const smm_result_scales &scales = params.d_scales;
    const uint32_t lane = smm_kept(smm_lane());
#pragma unroll
    for (int i = 0; i < kSlabs * kBlocks * 2; i++) {
        const int slab = i / 2 / smm_most(kBlocks, 1);
        const int block = i / 2 % smm_most(kBlocks, 1);
        float values[kBlockValues];
#pragma unroll
        for (int j = 0; j < kBlockValues; j++) {
            values[j] = sums[slab][kGated ? 4 * j + i % 2 : 2 * kBlockValues * block + j / 2 * 4 + i % 2 * 2 + j % 2];
        }
        uint32_t vectors[2][4];
        const float scale = smm_quantize_block<kGated>(params, values, lane, vectors);
        const int tile_row = consumer.part_of(slab) * 64 + consumer.slab_row + i % 2 * 8;
        const int64_t row = work.row + tile_row;
        const int column = (work.column >> kGated) + block * SMM_D_SCALE_BLOCK;
        if (smm_is_own_row(work, tile_row) && column < params.epilogue.n >> kGated) {
            unsigned char *target = static_cast<unsigned char *>(params.epilogue.d) + work.group * d.group_stride +
                                    row * d.row_stride + column + lane % 4 * 16;
            smm_store_codes(params.epilogue.vector_stores, target, vectors[0]);
            smm_store_codes(params.epilogue.vector_stores, target + SMM_D_SCALE_BLOCK / 2, vectors[1]);
            if (lane % 4 == 0) {
                scales.data[work.group * scales.group_stride + row * scales.row_stride +
                            column / SMM_D_SCALE_BLOCK * scales.block_stride] = smm_encode(SMM_TYPE_F32, scale);
            }
        }
    }
}
