// One step of a packed B on its way from a stage to the left operands of its wgmmas. Every result is exact.
//
// core/packing.h has put each code where a few masks and shifts leave it in its place, so A stays as the caller has it.
#pragma once

#include "cuda/device/decode/integer.cuh"
#include "cuda/hopper/device/consumer.cuh"

constexpr bool kPackedToFp8 = kPacking == SMM_PACKING_MXFP4_FOR_FP8;
constexpr bool kPackedToF16 = kAType == SMM_TYPE_F16;
constexpr int kWgmmaK = kWgmmaBytes / kABytesPerK;
using PackedIntegers = IntegerDecoder<SMM_TYPE_I4, kPackedToF16 ? SMM_TYPE_F16 : SMM_TYPE_BF16>;

/// What the sums are still to be multiplied by, besides any scale for each row.
constexpr float kPackedFactor = smm_packing_is_int4(kPacking)   ? PackedIntegers::kFactor
                                : kPacking == SMM_PACKING_NVFP4 ? 256.0F
                                : kPackedToFp8                  ? 0x1p-13F
                                : kPackedToF16                  ? 0.5F
                                                                : 1.0F;

static __device__ __forceinline__ uint32_t smm_mul_pairs(uint32_t a, uint32_t b) {
    return kPackedToF16 ? smm_mul_f16x2(a, b) : smm_mul_bf16x2(a, b);
}

/// Where in a stage a thread finds its codes, scales and zero points in its band's first slab.
struct PackedPlaces {
    uint32_t codes;
    uint32_t scales;
    uint32_t zero_points;
    uint32_t top_exponent_bits = smm_kept(0x70007000);  ///< Of NVFP4's scales. A constant would be made anew each step.

    __device__ __forceinline__ PackedPlaces(const smm_hopper_params &params, const Consumer &consumer) {
        const uint32_t band = consumer.index * kStepSlabs * smm_slab_bytes_of(params);
        const uint32_t thread = 32 * consumer.warp + smm_lane();
        codes = smm_kept(band + 16 * thread);
        scales = smm_kept(band + smm_slab_scales_offset(kPacking) + thread / 4 * 4 * smm_pair_scale_words(kPacking));
        zero_points = band + smm_slab_zero_points_offset(kPacking) + thread / 4 * SMM_PAIR_ZERO_POINT_BYTES;
    }
};

class PackedStep {
  public:
    __device__ __forceinline__ PackedStep(const smm_hopper_params &params, const PackedPlaces &places)
        : params_(params), places_(places) {
#pragma unroll
        for (uint32_t &addend : addends_) {
            addend = PackedIntegers::kSymmetric;
        }
    }

    __device__ __forceinline__ void load(const Consumer &consumer) {
        const auto at = [&](int slab) {
            return smm_shared().stages + consumer.stage_start() + slab * smm_slab_bytes_of(params_);
        };
#pragma unroll
        for (int run = 0; run < kRuns; run++) {
            *reinterpret_cast<uint4 *>(&words_[4 * run]) =
                *reinterpret_cast<const uint4 *>(at(run / kSlabRuns) + run % kSlabRuns * SMM_RUN_BYTES + places_.codes);
            if constexpr (kScaleWords == 2) {
                *reinterpret_cast<uint2 *>(&scales_[2 * run]) =
                    *reinterpret_cast<const uint2 *>(at(run) + places_.scales);
            } else if (run < kStepSlabs) {
                scales_[run] = *reinterpret_cast<const uint32_t *>(at(run) + places_.scales);
            }
        }
        if (smm_packing_is_int4(kPacking) && kPromotes && params_.packed.has_zero_points) {
            constexpr uint32_t kNegatedLift = kPackedToF16 ? 0xF800F800 : 0xFF00FF00;
#pragma unroll
            for (int unit = 0; unit < kStepSlabs * kScaleWords; unit++) {
                const uint32_t word = *reinterpret_cast<const uint32_t *>(at(unit / kScaleWords) + places_.zero_points);
                addends_[unit] = smm_mul_pairs(smm_packed_bytes_of_block(word, unit % kScaleWords), kNegatedLift);
            }
        }
    }

    /// INT4's scales for the thread's two rows, as smm_widen_scales() takes them.
    __device__ __forceinline__ uint32_t scales_of(int unit) const {
        return scales_[unit];
    }

    /// Makes the left operands of the step's wgmmas from `first` on.
    template <int kCount>
    __device__ __forceinline__ void decode(int first, uint32_t (&fragments)[kCount][4]) const {
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            if constexpr (kPackedToFp8) {
                decode_to_e5m2(first + i, fragments[i]);
            } else if constexpr (smm_packing_is_int4(kPacking)) {
                decode_int4(first + i, fragments[i]);
            } else {
                decode_e2m1(first + i, fragments[i]);
            }
        }
        smm_pin_fragments(fragments);
    }

  private:
    static constexpr int kRuns = kTileK / SMM_RUN_K;
    static constexpr int kSlabRuns = smm_slab_k(kPacking) / SMM_RUN_K;
    static constexpr int kScaleWords = smm_pair_scale_words(kPacking);

    __device__ __forceinline__ void decode_int4(int index, uint32_t (&fragment)[4]) const {
        const uint32_t addends = addends_[index * kWgmmaK * kScaleWords / smm_slab_k(kPacking)];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            uint32_t pairs[4];
            PackedIntegers::decode(&words_[index], smm_repeat_half(addends, row), pairs);
            fragment[row] = pairs[row];
            fragment[2 + row] = pairs[2 + row];
        }
#pragma unroll
        for (int i = 0; i < 4 && !kPromotes; i++) {
            fragment[i] = smm_mul_pairs(fragment[i], smm_repeat_half(scales_[index / 2], i % 2));
        }
    }

    /// For the block that wgmma `index` lies in, with a row in each half.
    __device__ __forceinline__ uint32_t multipliers(int index) const {
        if constexpr (kPacking == SMM_PACKING_NVFP4) {
            constexpr uint32_t kBits =
                0x0FF00FF0;  // Those of smm_packed_nvfp4_scales(), whose mask would take a second instruction.
            const uint32_t word = index % 2 == 0 ? scales_[index / 2] : smm_rotate_left(scales_[index / 2], 24);
            return kPackedToF16 ? (word & kBits) << 3 : smm_select_bits(kBits, word, places_.top_exponent_bits);
        } else {
            const uint32_t distances = smm_packed_bytes_of_block(scales_[index / 4], index / 2 % 2);
            return kPackedToF16 ? 0x78007800 - (__vminu2(distances, 0x001E001E) << 10) : 0x7E807E80 - (distances << 7);
        }
    }

    __device__ __forceinline__ void decode_e2m1(int index, uint32_t (&fragment)[4]) const {
        const uint32_t scales = multipliers(index);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t pair = smm_packed_e2m1_pair(words_[index], i);
            // Times 9, the magnitudes are also three bits higher, where f16 has those fields.
            fragment[i] = smm_mul_pairs(kPackedToF16 ? pair * 9 & 0x8E008E00 : pair, smm_repeat_half(scales, i % 2));
        }
    }

    /// Looks each magnitude up in a table of eight bytes that has its block's scale in it.
    __device__ __forceinline__ void decode_to_e5m2(int index, uint32_t (&fragment)[4]) const {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint32_t distance = __byte_perm(scales_[index / 2], 0, 0x4440 + 2 * row + index % 2);
            const uint32_t low = 0x72706C00 - distance * 0x04040400;
            const uint32_t high = 0x7A787674 - distance * 0x04040404;
            const uint32_t word = words_[2 * index + row];
            const uint32_t magnitudes = word & 0x77777777;
            fragment[row] = smm_prmt(low, high, magnitudes) | (word << 4 & 0x80808080);
            fragment[2 + row] = smm_prmt(low, high, magnitudes >> 16) | (word & 0x80808080);
        }
    }

    const smm_hopper_params &params_;
    const PackedPlaces &places_;
    alignas(16) uint32_t words_[4 * kRuns] = {};
    alignas(8) uint32_t scales_[kStepSlabs * kScaleWords] = {};
    uint32_t addends_[kStepSlabs * kScaleWords];
};

static __device__ __forceinline__ float2 smm_widen_scales(const smm_hopper_params &params, uint32_t scales) {
    return params.packed.has_f16_scales
               ? float2{smm_cvt_f32_f16(smm_half_of(scales, 0)), smm_cvt_f32_f16(smm_half_of(scales, 1))}
               : float2{__uint_as_float(scales << 16), __uint_as_float(scales & 0xFFFF0000)};
}
