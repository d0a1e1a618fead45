// From a stage of shared memory to pairs of 16-bit values. Every conversion is exact.
//
// A piece is the 32 neighbouring elements that a lane takes from one span of one row. They are decoded eight at a time,
// to four pairs: in the stored order, or, where B is e2m1 or integers, with elements i and i + 4 in pair i. With
// kLanesTakeTurns, a piece is eight elements from each 32 of the span.
#pragma once

#include "cuda/device/decode/integer.cuh"
#include "cuda/device/decode/weights.cuh"
#include "cuda/stream/device/copier.cuh"
#include "cuda/stream/device/variant.cuh"

using Integers = IntegerDecoder<kB == SMM_STREAM_INT8 ? SMM_TYPE_I8 : SMM_TYPE_I4, kMultiplied>;

extern __shared__ __align__(128) char smm_shared[];

template <typename T>
static __device__ __forceinline__ T &smm_at_shared(uint32_t address) {
    return *static_cast<T *>(__cvta_shared_to_generic(address));
}

/// Where a lane's pieces of a row lie in a stage.
template <smm_stream_format kFormat, int kStepK>
struct PiecePlace {
    using Rows = StagedRows<kFormat, kStepK>;
    /// From one lane's first element to the next lane's.
    static constexpr int kLaneBytes = (kLanesTakeTurns ? 8 : 32) * Rows::kTraits.bits / 8;

    uint32_t chunks;
    uint32_t scales;

    PiecePlace() = default;

    __device__ __forceinline__ PiecePlace(int first_chunk, int first_scale, uint32_t row)
        : chunks(smm_kept(first_chunk + Rows::chunk_at(row, smm_lane() % 4 * kLaneBytes / 16) +
                          smm_lane() % 4 * kLaneBytes % 16)),
          scales(first_scale + row * Rows::kScaleBytes +
                 (Rows::kIsInteger ? 0 : smm_lane() % 4 * Rows::kTraits.span_scale_bytes / 4)) {
        if constexpr (Rows::kTraits.scale == SMM_TYPE_E4M3 || Rows::kTraits.scale == SMM_TYPE_E8M0) {
            scales = smm_kept(scales);
        }
    }
};

/// Decodes to kTo. With kSmallScales, no scale of MXFP4 may exceed 1, which leaves it room for e2m1's missing 2^126.
template <smm_stream_format kFormat, int kStepK, smm_type kTo, bool kInterleaved, bool kSmallScales>
class Piece {
    using Rows = StagedRows<kFormat, kStepK>;
    static constexpr int kChunks = Rows::kTraits.bits / 4;
    static constexpr int kUnits = SMM_STREAM_SPAN / kUnitK;

  public:
    /// What the sums are still to be multiplied by: the part of e2m1's missing power that an e4m3 scale has no room
    /// for.
    static constexpr float kFactor = kFormat != SMM_STREAM_NVFP4 ? 1.0F : kTo == SMM_TYPE_F16 ? 128.0F : 256.0F;

    /// Reads the row that lies `rows_on`, a multiple of eight, after that of `place`. `stage` is a shared-memory
    /// address.
    __device__ __forceinline__ Piece(uint32_t stage, PiecePlace<kFormat, kStepK> place, int rows_on, int span) {
        constexpr bool kReadsWords = kLanesTakeTurns && kChunks == 1;
        static_assert(!kLanesTakeTurns || kChunks != 2);
#pragma unroll
        for (int i = 0; i < (kReadsWords ? 4 : kChunks); i++) {
            const uint32_t on =
                kLanesTakeTurns ? Rows::chunk_at(0, (4 * span + i) * kChunks) : (4 * span * kChunks + i) * 16;
            const uint32_t address = ((stage + place.chunks) ^ on % 128) + on / 128 * 128 + rows_on * Rows::kRowBytes;
            if constexpr (kReadsWords) {
                words_[i] = smm_at_shared<uint32_t>(address);
            } else {
                const uint4 words = smm_at_shared<uint4>(address);
                words_[4 * i] = words.x;
                words_[4 * i + 1] = words.y;
                words_[4 * i + 2] = words.z;
                words_[4 * i + 3] = words.w;
            }
        }
        const uint32_t scales =
            stage + place.scales + rows_on * Rows::kScaleBytes + span * Rows::kTraits.span_scale_bytes;
        if constexpr (Rows::kIsInteger) {
#pragma unroll
            for (int unit = 0; unit < kUnits; unit++) {
                units_[unit] = smm_at_shared<uint2>(scales + unit * SMM_STREAM_UNIT_BYTES);
            }
        } else {
            prepare_scales(kFormat == SMM_STREAM_NVFP4 ? smm_at_shared<uint16_t>(scales)
                                                       : smm_at_shared<uint8_t>(scales));
        }
    }

    /// For integers: what the sums of the unit that holds an eight are to be multiplied by.
    __device__ __forceinline__ float unit_scale(int eight) const {
        return __uint_as_float(units_[eight * kUnits / 4].x);
    }

    __device__ __forceinline__ auto &words() {
        return words_;
    }

    __device__ __forceinline__ void decode(int eight, uint32_t (&pairs)[4]) const {
        place(eight, pairs);
#pragma unroll
        for (uint32_t &pair : pairs) {
            if constexpr (kFormat == SMM_STREAM_MXFP4 && !kSmallScales) {
                constexpr uint32_t kTwoTo126 = 0x7E807E80;
                pair = smm_mul_bf16x2(pair, kTwoTo126);
            }
            if constexpr (kFormat == SMM_STREAM_NVFP4 && kTo == SMM_TYPE_F16) {
                pair = smm_mul_f16x2(pair, scales_[eight / 2]);
            } else if constexpr (kFormat == SMM_STREAM_NVFP4) {
                pair = smm_mul_bf16x2(pair, scales_[eight / 2]);
            } else if constexpr (Rows::kTraits.scale == SMM_TYPE_E8M0) {
                pair = smm_mul_bf16x2(pair, scales_[0]);
            }
        }
    }

  private:
    __device__ __forceinline__ void prepare_scales(uint32_t codes) {
        if constexpr (kFormat == SMM_STREAM_NVFP4) {
            constexpr uint32_t kTwoTo7 = 0x58005800;
            const uint32_t halves = smm_cvt_f16x2_e4m3x2(codes);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const float wide = smm_cvt_f32_f16(smm_half_of(halves, i)) * 0x1p118F;
                scales_[i] = kTo == SMM_TYPE_F16 ? smm_repeat_half(smm_mul_f16x2(halves, kTwoTo7), i)
                                                 : smm_repeat_half(__float_as_uint(wide), 1);
            }
        } else if constexpr (kFormat == SMM_STREAM_MXFP4 && kSmallScales) {
            scales_[0] = (codes + 126) * 0x00800080;
        } else if constexpr (Rows::kTraits.scale == SMM_TYPE_E8M0) {
            scales_[0] = smm_e8m0_pair(codes);
        }
    }

    __device__ __forceinline__ void place(int eight, uint32_t (&pairs)[4]) const {
        const uint32_t *words = words_ + eight * kChunks;
        if constexpr (Rows::kIsInteger) {
            Integers::decode(words, units_[eight * kUnits / 4].y, pairs);
        } else if constexpr (kChunks == 1 && kTo == SMM_TYPE_F16) {
            smm_place_e2m1_in_f16(words[0], pairs);
        } else if constexpr (kChunks == 1) {
            smm_place_e2m1(words[0], pairs);
        } else {
            static_assert(kChunks == 4 || !kInterleaved);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if constexpr (kChunks == 2) {
                    pairs[i] = smm_decode_fp8_half<SMM_TYPE_E4M3, kTo>(words[i / 2], i % 2);
                } else {
                    pairs[i] = kInterleaved ? __byte_perm(words[i / 2], words[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632)
                                            : words[i];
                }
            }
        }
    }

    uint32_t words_[4 * kChunks];
    uint32_t scales_[2];
    uint2 units_[kUnits];  // As UnitLoader stores them.
};
