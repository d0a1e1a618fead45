// One step's weights on their way from a stage to the left operands of its wgmmas, as 16-bit values.
//
// K goes by in runs of 64. Of each of its two rows a thread decodes 16 neighbouring elements, which share a scale; A
// has been reordered to match (SMM_PREPASS_EXPAND). One-byte scales are multiplied into the weights, exactly.
#pragma once

#include "cuda/device/decode/weights.cuh"
#include "cuda/hopper/device/consumer.cuh"

constexpr int kRunK = 64;
constexpr smm_type kDecodedType = kAType == SMM_TYPE_F16 ? SMM_TYPE_F16 : SMM_TYPE_BF16;
using Decoder = WeightDecoder<kLoop == SMM_LOOP_DECODE ? kBType : SMM_TYPE_E4M3, kBScaleType, kDecodedType>;
constexpr float kDecodingFactor = Decoder::kFactor;

/// A thread's 16 elements of one row in one run.
struct alignas(8 * Decoder::kWordsForEight) PackedRun {
    uint32_t words[2 * Decoder::kWordsForEight];
};

constexpr int kRuns = kTileK / kRunK;

/// Where in a stage a thread finds each run of its first row, and its scale. The second row lies 8 further on.
struct CodePlaces {
    int row;
    int scale_entries[2];  ///< Of f32 scales.
    int packed[kRuns];
    int scales[kRuns];
    int next_scale;  ///< With blocks of 32 two runs share a word of scales, and with short steps they take it in turns.

    __device__ __forceinline__ CodePlaces(const smm_hopper_params &params, const Consumer &consumer, int column)
        : row(consumer.index * 64 + consumer.slab_row) {
        const int k_shift = kBScaleType == SMM_TYPE_E4M3 ? 0 : params.b_scales.k_shift;
        const int word = smm_scale_word_offset(column, row);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            scale_entries[i] = kBScaleType == SMM_TYPE_F32 ? smm_kept(smm_b_scale_entry(params, row + 8 * i)) : 0;
        }
        next_scale = kRuns == 1 ? 2 * k_shift : 0;
#pragma unroll
        for (int run = 0; run < kRuns; run++) {
            const uint32_t plain = row * kBRowBytes + (run * 4 + smm_lane() % 4) * sizeof(PackedRun);
            const uint32_t block = static_cast<uint32_t>(run * 4 + smm_lane() % 4) >> k_shift;
            packed[run] = smm_kept(plain ^ (plain / 128 % (kBRowBytes / 16) * 16));
            scales[run] = kBScaleType == SMM_TYPE_E4M3 && run > 0
                              ? scales[0] + run * kScaleUnitBytes  // Spares a register.
                              : smm_kept(word + block / 4 * kScaleUnitBytes + block % 4);
        }
    }
};

/// A thread's weights and their scales in one step.
class StepCodes {
  public:
    /// What the sums of each of its rows are still to be multiplied by.
    float row_scales[2] = {1.0F, 1.0F};

    __device__ __forceinline__ void load(const CodePlaces &places, const Consumer &consumer, uint32_t step) {
        const unsigned char *packed = smm_shared().stages + consumer.stage_start();
        const unsigned char *scales =
            smm_shared().b_scales[kByteScales ? consumer.slot() : 0] + step % 2 * places.next_scale;
#pragma unroll
        for (int run = 0; run < kRuns; run++) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                packed_[run][i] =
                    *reinterpret_cast<const PackedRun *>(packed + places.packed[run] + 8 * i * kBRowBytes);
                codes_[run][i] = kByteScales ? scales[places.scales[run] + smm_unit_offset(8 * i)] : 0;
            }
            if constexpr (Decoder::kNeedsWindows) {
                windows_.add(run, codes_[run][0], codes_[run][1]);
            }
        }
        if constexpr (kBScaleType == SMM_TYPE_F32) {
            row_scales[0] = consumer.scales.of_b()[places.scale_entries[0]];
            row_scales[1] = consumer.scales.of_b()[places.scale_entries[1]];
        }
    }

    /// Comes before each pass over the step. Only ScaleWindows can need more than one.
    __device__ __forceinline__ void start_pass() {
        if constexpr (Decoder::kNeedsWindows) {
            windows_.take_largest(row_scales);
        }
    }

    /// Whether any thread of the warpgroup has weights left for another pass.
    __device__ __forceinline__ bool needs_pass(const Consumer &consumer) const {
        return Decoder::kNeedsWindows && !consumer.all(windows_.are_done());
    }

    /// Makes the left operands of the step's wgmmas from `first` on.
    template <int kCount>
    __device__ __forceinline__ void decode(int first, uint32_t (&fragments)[kCount][4]) const {
#pragma unroll
        for (int i = 0; i < kCount; i += 2) {
            const int run = (first + i) / 4;
            const uint32_t scales = Decoder::kNeedsWindows
                                        ? windows_.multipliers[run]
                                        : Decoder::prepare_two_scales(codes_[run][0], codes_[run][1]);
#pragma unroll
            for (int row = 0; row < 2; row++) {
                uint32_t pairs[4];
                const uint32_t *words = packed_[run][row].words + (first + i) / 2 % 2 * Decoder::kWordsForEight;
                Decoder::decode_quickly(words, scales, row, pairs);
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    fragments[i + j / 2][j % 2 * 2 + row] = pairs[j];
                }
            }
        }
        if (Decoder::kHasSmallScales && __builtin_expect(has_large_scale(), false)) {
#pragma unroll
            for (int i = 0; i < 4 * kCount; i++) {
                const uint32_t rest = Decoder::prepare_rest(codes_[(first + i / 4) / 4][i % 2]);
                fragments[i / 4][i % 4] = smm_mul_bf16x2(fragments[i / 4][i % 4], rest);
            }
        }
        smm_pin_fragments(fragments);
    }

  private:
    __device__ __forceinline__ bool has_large_scale() const {
        uint32_t all = 0;
#pragma unroll
        for (const auto &codes : codes_) {
            all |= codes[0] | codes[1];
        }
        return __any_sync(kAllLanes, all > 127);
    }

    PackedRun packed_[kRuns][2];
    uint32_t codes_[kRuns][2];
    ScaleWindows<kBType, kRuns> windows_;
};
