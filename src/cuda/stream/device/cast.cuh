// Quantising A inside the product, which saves a launch.
#pragma once

#include "cuda/device/quantize.cuh"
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
                magnitudes[row] = max(magnitudes[row], smm_largest_magnitude({words.x, words.y, words.z, words.w}));
            }
        }
#pragma unroll
        for (int row = 0; row < kRows; row++) {
            const uint32_t largest = __reduce_max_sync(kAllLanes, magnitudes[row]);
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
                uint32_t largest = smm_largest_magnitude(words);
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
                const uint32_t codes = smm_quantize_pairs<kSource>(words + i, scale.factor);
                words[i] = smm_decode_fp8_half<SMM_TYPE_E4M3, kMultiplied>(codes, 0);
                words[i + 1] = smm_decode_fp8_half<SMM_TYPE_E4M3, kMultiplied>(codes, 1);
            }
        });
    }

  private:
    __device__ __forceinline__ smm_block_scale scale_for(uint32_t magnitude) const {
        return smm_scale_for(params_.cast_source, magnitude, params_.cast_rule, 0);
    }

    const smm_stream_params &params_;
    smm_block_scale row_scale_ = {};
};
