// The main loop for quantised B and 16-bit A. B takes the 64-row side of wgmma, which may come from registers, and is
// decoded on its way there, so that no expanded copy ever exists.
//
// K goes by in runs of 64. Of each of its two rows a thread decodes 16 neighbouring elements, which share a scale; A
// has been reordered to match (SMM_PREPASS_EXPAND). Half a step is decoded while the half before it is multiplied.
// One-byte scales are multiplied into the weights, exactly. f32 scales join the sums every 128 of K, as for FP8.
#pragma once

#include "cuda/device/decode/weights.cuh"
#include "cuda/hopper/device/consumer.cuh"

constexpr int kRunK = 64;
using Decoder = WeightDecoder<kBType, kBScaleType>;

/// A thread's 16 elements of one row in one run.
struct alignas(8 * Decoder::kWordsForEight) PackedRun {
    uint32_t words[2 * Decoder::kWordsForEight];
};

constexpr int kRuns = kTileK / kRunK;

/// Where in a stage a thread finds each run of its first row, and its scale. The second row lies 8 further on.
struct WeightPlaces {
    int row;
    int packed[kRuns];
    int scales[kRuns];
    int next_scale;  ///< With blocks of 32 two runs share a word of scales, and with short steps they take it in turns.

    __device__ __forceinline__ WeightPlaces(const smm_hopper_params &params, const Consumer &consumer, int column)
        : row(consumer.index * 64 + consumer.slab_row) {
        const int k_shift = kBScaleType == SMM_TYPE_E4M3 ? 0 : params.b_scales.k_shift;
        const int word = smm_unit_offset(kTileN == 128 ? row : column + row);
        next_scale = kRuns == 1 ? 2 * k_shift : 0;
#pragma unroll
        for (int run = 0; run < kRuns; run++) {
            const uint32_t plain = row * kBRowBytes + (run * 4 + smm_lane() % 4) * sizeof(PackedRun);
            const uint32_t block = static_cast<uint32_t>(run * 4 + smm_lane() % 4) >> k_shift;
            packed[run] = smm_kept(plain ^ (plain / 128 % (kBRowBytes / 16) * 16));
            scales[run] = smm_kept(word + block / 4 * kScaleUnitBytes + block % 4);
        }
    }
};

/// A thread's weights and one-byte scales in one step.
class StepWeights {
  public:
    __device__ __forceinline__ StepWeights(const WeightPlaces &places, const Consumer &consumer, uint32_t step) {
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
        }
    }

    /// Makes the left operands of the step's wgmmas from `first` on.
    template <int kCount>
    __device__ __forceinline__ void decode(int first, uint32_t (&fragments)[kCount][4]) const {
#pragma unroll
        for (int i = 0; i < kCount; i += 2) {
            const int run = (first + i) / 4;
            const uint32_t scales = Decoder::prepare_two_scales(codes_[run][0], codes_[run][1]);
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
        // Without this the compiler may finish the decoding between the wgmmas, which stalls them.
#pragma unroll
        for (int i = 0; i < 4 * kCount; i++) {
            asm volatile("" : "+r"(fragments[i / 4][i % 4]) : : "memory");
        }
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
};

template <int kActiveParts>
static __device__ __forceinline__ void smm_main_loop_decode(const smm_hopper_params &params, Consumer &consumer,
                                                            const WeightPlaces &places, int steps, Sums &sums) {
    using Form = WgmmaForm<SMM_TYPE_BF16, SMM_TYPE_BF16>;
    constexpr int kColumns = kActiveParts * kPartRows;
    constexpr int kHalf = kTileK / 32;
    static_assert(kTeams == 1 || kRuns > 1);
    float step_sums[kByteScales ? 1 : kColumns / 2];
    float *const target = kByteScales ? sums[0] : step_sums;
    uint32_t fragments[2][kHalf][4];
    uint32_t running_slot = 0;
    smm_pin_registers<kColumns / 2>(sums[0]);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        consumer.wait_for_stage(smm_stage_bytes(kActiveParts));
        const StepWeights weights(places, consumer, step);
        float row_scales[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if constexpr (!kByteScales) {
                row_scales[half] = consumer.scales.of_b()[(places.row + 8 * half) >> params.b_scales.entry_shift];
            }
            weights.decode(half * kHalf, fragments[half]);
            smm_wgmma_fence();
#pragma unroll
            for (int i = 0; i < kHalf * kATerms; i++) {
                const int index = half * kHalf + i / kATerms;
                const int box = index / 4 * kATerms + i % kATerms;
                const int a = kBStageBytes + box * smm_a_box_pitch(kActiveParts) + index % 4 * kWgmmaBytes;
                Wgmma<kColumns>::template from_registers<Form>(target, fragments[half][i / kATerms],
                                                               consumer.descriptor(a), kByteScales || half + i > 0);
            }
            smm_wgmma_commit();
            smm_wgmma_wait<1>();
            if (kByteScales && half == 0 && step > 0) {
                consumer.release_stage(running_slot);
            }
        }
        running_slot = consumer.next_stage();
        if constexpr (!kByteScales) {
            smm_wgmma_wait<0>();
            smm_pin_registers<kColumns / 2>(step_sums);
            consumer.release_stage(running_slot);
#pragma unroll
            for (int i = 0; i < kColumns / 2; i++) {
                sums[0][i] = fmaf(row_scales[i / 2 % 2], step_sums[i], sums[0][i]);
            }
        }
    }
    if constexpr (kByteScales) {
        smm_wgmma_wait<0>();
        smm_pin_registers<kColumns / 2>(sums[0]);
        if (steps > 0) {
            consumer.release_stage(running_slot);
        }
    }
}

/// Where steps are long, the last is worth cutting short if K ends in its first half.
constexpr bool kHasShortSteps = kTileK > 128 && kTeams == 1;

/// Takes such a step, whose `k_size` is at most half. It runs once in a tile, so it spares registers and not waits.
template <int kActiveParts>
static __device__ __forceinline__ void smm_decode_short_step(Consumer &consumer, const WeightPlaces &places, int k_size,
                                                             Sums &sums) {
    constexpr int kColumns = kActiveParts * kPartRows;
    consumer.wait_for_stage(smm_stage_bytes(kActiveParts));
    const StepWeights weights(places, consumer, 0);
#pragma unroll
    for (int run = 0; run < kRuns / 2; run++) {
        if (run == 0 || run * kRunK < k_size) {
            uint32_t fragments[4][4];
            weights.decode(4 * run, fragments);
            smm_wgmma_fence();
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int a = kBStageBytes + run * smm_a_box_pitch(kActiveParts) + i * kWgmmaBytes;
                Wgmma<kColumns>::template from_registers<WgmmaForm<SMM_TYPE_BF16, SMM_TYPE_BF16>>(
                    sums[0], fragments[i], consumer.descriptor(a), true);
            }
            smm_wgmma_commit();
            smm_wgmma_wait<0>();
        }
    }
    smm_pin_registers<kColumns / 2>(sums[0]);
    consumer.release_stage(consumer.next_stage());
}
