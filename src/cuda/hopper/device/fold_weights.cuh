// MXFP4 and MXFP8 weights as e4m3 operands of wgmma, with the scales of a step folded into them.
//
// A row's reference is the largest of its scales in the step, and each block is shifted down by its distance from that.
// e2m1 starts from the top of e4m3's range, and so stays exact for a long way. e4m3 has no room to spare, and may
// round.
#pragma once

#include "cuda/device/decode/weights.cuh"
#include "cuda/hopper/device/consumer.cuh"

/// The wgmmas along a step.
constexpr int kSlices = SMM_HOPPER_SCALE_K / kWgmmaBytes;
constexpr uint32_t kEachByte = 0x01010101;
constexpr uint32_t kNanScale = 0xFF;
constexpr uint32_t kMagnitudeBits = kBBits == 4 ? 0x77777777 : 0x7F7F7F7F;

/// Where in a stage a thread finds its weights, and the scales of its two rows.
class FoldPlaces {
  public:
    /// With blocks of 16 a row has two words of scales in a step. This is the way to the second, or else 0,
    const uint32_t second_word;
    /// and this picks from the two the scales of a thread's own weights.
    const uint32_t own_scales;

    __device__ __forceinline__ FoldPlaces(const smm_hopper_params &params, const Consumer &consumer, int column)
        : second_word(smm_uniform(params.b_scales.k_shift == 0 ? kScaleUnitBytes : 0)),
          own_scales(smm_kept(second_word == 0     ? 0x3210
                              : smm_lane() % 4 < 2 ? 0x6420
                                                   : 0x7531)) {
        const int lane = smm_kept(smm_lane());  // So that nothing here is held from tile to tile.
        const int first_row = consumer.index * 64 + 16 * consumer.warp;
        const uint32_t plain = (first_row + lane % 16) * kBRowBytes + lane / 16 * 16;
        weights_ = smm_kept(smm_shared_address(smm_shared().stages) + (plain ^ (plain / 128 % (kBRowBytes / 16) * 16)));
        // The scales of rows past N are padding, which must not decide the route.
        const int last_row = max(params.epilogue.n - 1 - column, 0);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            scales_[i] = smm_kept(smm_unit_offset(min(first_row + lane / 4 + 8 * i, last_row)));
        }
    }

    /// Of 32 bytes of K: a word of the first 16 from each of the two rows, and then the same of the second 16.
    __device__ __forceinline__ void load_words(const Consumer &consumer, uint32_t index, uint32_t (&words)[4]) const {
        smm_ldmatrix_x4((consumer.stage_start() + weights_) ^ (index * kWgmmaBytes), words);
    }

    /// The row's first four scales in the step. Any more are one unit further on.
    __device__ __forceinline__ const unsigned char *scales(const Consumer &consumer, int row) const {
        return smm_shared().b_scales[consumer.slot()] + scales_[row];
    }

  private:
    uint32_t weights_;
    uint32_t scales_[2];
};

/// A thread's left operands for a step, and what the sums of its two rows are to be multiplied by.
struct FoldedStep {
    uint32_t fragments[kSlices][4];
    float row_scales[2];

    /// Without this the compiler may finish making the operands between the wgmmas, which stalls them.
    __device__ __forceinline__ void pin() {
#pragma unroll
        for (int i = 0; i < 4 * kSlices; i++) {
            asm volatile("" : "+r"(fragments[i / 4][i % 4]) : : "memory");
        }
    }
};

/// What a step's scales ask of a thread's two rows.
class StepShifts {
  public:
    /// A byte for each slice.
    uint32_t of_row[2];

    __device__ __forceinline__ StepShifts(const Consumer &consumer, const FoldPlaces &places) {
        uint32_t own[2];
        uint32_t largest[2];  // In the upper byte of each half, which decides a comparison of halves.
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const unsigned char *scales = places.scales(consumer, row);
            own[row] = *reinterpret_cast<const uint32_t *>(scales);
            largest[row] = __vmaxu2(own[row], own[row] << 8);
            if constexpr (kBBits == 4) {
                const uint32_t more = *reinterpret_cast<const uint32_t *>(scales + places.second_word);
                largest[row] = __vimax3_u16x2(largest[row], more, more << 8);
                own[row] = smm_prmt(own[row], more, places.own_scales);
            }
        }
        references_ =
            __vmaxu2(__byte_perm(largest[0], largest[1], 0x5410), __byte_perm(largest[0], largest[1], 0x7632));
#pragma unroll
        for (int row = 0; row < 2; row++) {
            of_row[row] = __byte_perm(references_, 0, row == 0 ? 0x1111 : 0x3333) - own[row];
        }
    }

    __device__ __forceinline__ uint32_t at(int row, int slice) const {
        return __byte_perm(of_row[row], 0, 0x4440 + slice);
    }

    __device__ __forceinline__ float row_scale(int row) const {
        return __uint_as_float(reference(row) << 23);
    }

    /// Not zero if a shift is over 7, or a reference is not in_range().
    __device__ __forceinline__ uint32_t unusual() const {
        return ((of_row[0] | of_row[1]) & 0xF8F8F8F8) | (~(references_ + 0x40004000) & 0x80008000);
    }

    /// Whether the row can go on with these words, of which `all` is the union.
    __device__ __forceinline__ bool takes(int row, uint32_t all) const {
        return reference(row) != kNanScale && (in_range(row) || (all & kMagnitudeBits) == 0);
    }

  private:
    __device__ __forceinline__ uint32_t reference(int row) const {
        return __byte_perm(references_, 0, row == 0 ? 0x4441 : 0x4443);
    }

    /// Within 2^-63 to 2^64, sums cannot leave f32's range while they wait for A's scales.
    __device__ __forceinline__ bool in_range(int row) const {
        return reference(row) - 64 < 128;
    }

    uint32_t references_;
};

/// Folds the current stage's weights in two parts, to fit under two batches of wgmmas. The constructor is mostly waits,
/// and finish() mostly arithmetic.
template <smm_type kType>
class StepFolder;

/// The weights come out 2^kE2m1Lift too large.
template <>
class StepFolder<SMM_TYPE_E2M1> {
  public:
    __device__ __forceinline__ StepFolder(const Consumer &consumer, const FoldPlaces &places)
        : shifts(consumer, places) {
#pragma unroll
        for (int i = 0; i < kSlices / 2; i++) {
            places.load_words(consumer, i, words_[i]);
        }
        bool is_exact = true;
        if (__builtin_expect(__any_sync(kAllLanes, shifts.unusual() != 0), false)) {
#pragma unroll
            for (int i = 0; i < 2 * kSlices; i++) {
                is_exact &= shifts.takes(i % 2, codes(i)) &
                            (shifts.at(i % 2, i / 2) <= kMostE2m1Shift || (codes(i) & kMagnitudeBits) == 0);
            }
        }
        is_exact_ = consumer.all(is_exact);
    }

    /// Returns whether every weight of the warpgroup is exact.
    __device__ __forceinline__ bool finish(const Consumer &, const FoldPlaces &, uint32_t (&fragments)[kSlices][4]) {
#pragma unroll
        for (int i = 0; i < 2 * kSlices; i++) {
            smm_e2m1_to_e4m3(codes(i), shifts.at(i % 2, i / 2), fragments[i / 2][i % 2], fragments[i / 2][i % 2 + 2]);
        }
        return is_exact_;
    }

    const StepShifts shifts;

  private:
    /// Of row i % 2 in slice i / 2.
    __device__ __forceinline__ uint32_t codes(int i) const {
        return words_[i / 4][i % 4];
    }

    uint32_t words_[kSlices / 2][4];
    bool is_exact_;
};

/// A shift is a subtraction from the exponents, unless a result would be subnormal or a code is NaN. Either shows as a
/// carry into a sign bit, and sends that slice through f16.
template <>
class StepFolder<SMM_TYPE_E4M3> {
  public:
    __device__ __forceinline__ StepFolder(const Consumer &consumer, const FoldPlaces &places)
        : shifts(consumer, places) {
#pragma unroll
        for (int slice = 0; slice < kSlices; slice++) {
            places.load_words(consumer, slice, words_[slice]);
        }
#pragma unroll
        for (int row = 0; row < 2; row++) {
            // The least magnitude that can be lowered.
            const uint32_t least = shifts.of_row[row] * 8 + ((shifts.of_row[row] + 7 * kEachByte) & 8 * kEachByte);
#pragma unroll
            for (int i = 0; i < 2 * kSlices; i++) {
                const uint32_t word = words_[i / 2][i % 2 * 2 + row];
                carries_[i / 2] |= (word + kEachByte) ^ (word - for_slice(least, i / 2));
            }
        }
        all_carries_ = carries_[0] | carries_[1] | carries_[2] | carries_[3];
        asm volatile("" : "+r"(all_carries_) : : "memory");
    }

    /// Returns whether every weight of the warpgroup is near enough.
    __device__ __forceinline__ bool finish(const Consumer &consumer, const FoldPlaces &places,
                                           uint32_t (&fragments)[kSlices][4]) {
#pragma unroll
        for (int i = 0; i < 4 * kSlices; i++) {
            fragments[i / 4][i % 4] = words_[i / 4][i % 4] - for_slice(shifts.of_row[i % 2] * 8, i / 4);
        }
        bool is_near = true;
        if (__builtin_expect(__any_sync(kAllLanes, ((all_carries_ & kSigns) | shifts.unusual()) != 0), false)) {
#pragma unroll
            for (int slice = 0; slice < kSlices; slice++) {
                if (!__any_sync(kAllLanes, ((carries_[slice] & kSigns) | shifts.unusual()) != 0)) {
                    continue;
                }
                uint32_t(&words)[4] = fragments[slice];
                places.load_words(consumer, slice, words);
#pragma unroll
                for (int row = 0; row < 2; row++) {
                    is_near &= shifts.takes(row, words[row] | words[row + 2]);
                    is_near &= round_block(shifts.at(row, slice), words[row], words[row + 2]);
                }
            }
        }
        return consumer.all(is_near);
    }

    const StepShifts shifts;

  private:
    static constexpr uint32_t kSigns = 0x80808080;

    static __device__ __forceinline__ uint32_t for_slice(uint32_t bytes, int slice) {
        return __byte_perm(bytes, 0, 0x1111 * slice);
    }

    /// Shifts a thread's eight codes of a block with rounding. Returns whether that moved none by more than 2^-13 of
    /// the block's largest. The whole warp calls it.
    static __device__ __forceinline__ bool round_block(uint32_t shift, uint32_t &first, uint32_t &second) {
        const bool is_exact = shift == 0 || ((first | second) & kMagnitudeBits) == 0;
        const __half2 larger = __hmax2_nan(smm_shift_e4m3(first, shift), smm_shift_e4m3(second, shift));
        const __half largest = __hmax_nan(larger.x, larger.y);
        const uint32_t large_lanes = __ballot_sync(kAllLanes, __hgeu(largest, __float2half(kLeastRoundedE4m3Block)));
        return is_exact | ((large_lanes >> (smm_lane() & ~3) & 0xF) != 0);
    }

    uint32_t words_[kSlices][4];
    uint32_t carries_[kSlices] = {};
    uint32_t all_carries_;
};

using Folder = StepFolder<kBBits == 4 ? SMM_TYPE_E2M1 : SMM_TYPE_E4M3>;

/// Returns false, in the whole warpgroup, if any weight would lose too much.
static __device__ __forceinline__ bool smm_finish_folding(Folder &folder, const Consumer &consumer,
                                                          const FoldPlaces &places, FoldedStep &step) {
    const bool is_allowed = folder.finish(consumer, places, step.fragments);
    step.pin();
    step.row_scales[0] = folder.shifts.row_scale(0);
    step.row_scales[1] = folder.shifts.row_scale(1);
    return is_allowed;
}
