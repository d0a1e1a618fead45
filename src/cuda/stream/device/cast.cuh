// Quantising A inside the product, which saves a launch. The elements and scales are those of smm_quantize(), to the
// bit.
#pragma once

#include "core/scaling.h"
#include "cuda/device/encode.cuh"
#include "cuda/device/with_type.cuh"
#include "cuda/stream/device/pieces.cuh"
#include "cuda/stream/device/variant.cuh"

constexpr bool kFindsScales = kA == SMM_STREAM_CAST && smm_stream_finds_scales(kTileM);

class Caster {
  public:
    __device__ __forceinline__ explicit Caster(const smm_stream_params &params) : params_(params) {}

    /// All the block's threads call it once, before they multiply. The warps meet where their first stages keep A's
    /// scales: `ring` is the address of this warp's stages, and `first_ring` that of the first warp's.
    __device__ __forceinline__ void find_row_scales(uint32_t ring, uint32_t first_ring) {
        constexpr int kRows = SMM_STREAM_MOST_SCANNED_ROWS;
        const int rows = params_.schedule.m;
        uint32_t magnitudes[kRows] = {};
#pragma unroll 4
        for (uint32_t chunk = threadIdx.x; chunk < params_.schedule.k / 8; chunk += blockDim.x) {
#pragma unroll
            for (int row = 0; row < kRows; row++) {
                const char *start = params_.a.data + uint64_t{params_.a.row_stride} * row;
                const uint4 words = row < rows ? __ldcg(reinterpret_cast<const uint4 *>(start) + chunk) : uint4{};
                magnitudes[row] = with_words(magnitudes[row], {words.x, words.y, words.z, words.w});
            }
        }
#pragma unroll
        for (int row = 0; row < kRows; row++) {
            const uint32_t largest = __reduce_max_sync(kAllLanes, larger_half(magnitudes[row]));
            if (smm_lane() == 0) {
                smm_at_shared<uint32_t>(ring + kStage.a_scales + 4 * row) = largest;
            }
        }
        __syncthreads();
        const uint32_t own = first_ring + kStage.a_scales + smm_lane() / 4 % kRows * 4;
        uint32_t largest = 0;
#pragma unroll
        for (uint32_t warp = 0; warp < SMM_STREAM_MOST_WARPS; warp++) {
            largest = max(
                largest, smm_at_shared<uint32_t>(own + min(warp, blockDim.x / 32 - 1) * kStages * params_.stage_bytes));
        }
        __syncthreads();
        row_scale_ = scale_for(largest);
    }

    /// Turns a lane's piece into the pairs of kMultiplied that its e4m3 codes stand for. `slot` is the address of its
    /// row's scale in the stage, which is there if it was given, and is written here otherwise.
    __device__ __forceinline__ void round(uint32_t (&words)[16], uint32_t slot) const {
        smm_block_scale scale = row_scale_;
        if (!kFindsScales || params_.cast_scales == SMM_CAST_GIVEN) {
            scale.factor = smm_quantizing_factor(SMM_GLOBAL_SCALE_NONE, smm_at_shared<float>(slot), 1.0F);
        } else {
            if (params_.cast_scales == SMM_CAST_BY_SPANS) {
                uint32_t largest = larger_half(with_words(0, words));
                largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
                scale = scale_for(max(largest, __shfl_xor_sync(kAllLanes, largest, 2)));
            }
            if (smm_lane() % 4 == 0) {
                smm_at_shared<uint32_t>(slot) = scale.code;
            }
            __syncwarp();
        }
        smm_with_type<SMM_TYPES_16_BIT>(params_.cast_source, [&]<smm_type kSource>() {
#pragma unroll
            for (int i = 0; i < 16; i += 2) {
                float values[4];
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    values[j] = __fmul_rn(widen(kSource, words[i + j / 2], j % 2), scale.factor);
                }
                const uint32_t codes = smm_encode_word<SMM_TYPE_E4M3>(values);
                words[i] = smm_decode_fp8_half<SMM_TYPE_E4M3, kMultiplied>(codes, 0);
                words[i + 1] = smm_decode_fp8_half<SMM_TYPE_E4M3, kMultiplied>(codes, 1);
            }
        });
    }

  private:
    /// Takes words into two running maxima of 16-bit magnitudes, which order as their bits do.
    template <int kCount>
    static __device__ __forceinline__ uint32_t with_words(uint32_t largest, const uint32_t (&words)[kCount]) {
#pragma unroll
        for (const uint32_t word : words) {
            largest = __vmaxu2(largest, word & 0x7FFF7FFF);
        }
        return largest;
    }

    static __device__ __forceinline__ uint32_t larger_half(uint32_t pair) {
        return max(pair & 0xFFFF, pair >> 16);
    }

    static __device__ __forceinline__ float widen(smm_type type, uint32_t pair, int half) {
        return type == SMM_TYPE_F16 ? smm_cvt_f32_f16(smm_half_of(pair, half))
                                    : __uint_as_float(half == 0 ? pair << 16 : pair & 0xFFFF0000);
    }

    __device__ __forceinline__ smm_block_scale scale_for(uint32_t magnitude) const {
        const smm_scaling scaling = {.rule = params_.cast_rule == SMM_SCALE_POW2 ? SMM_SCALE_POW2 : SMM_SCALE_AMAX,
                                     .type = SMM_TYPE_F32,
                                     .largest = smm_type_largest(SMM_TYPE_E4M3)};
        return smm_find_scale(&scaling, smm_magnitude_bits(widen(params_.cast_source, magnitude, 0)), 1.0F);
    }

    const smm_stream_params &params_;
    smm_block_scale row_scale_ = {};
};
