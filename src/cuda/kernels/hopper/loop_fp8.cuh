// The FP8 main loops, with an f32 scale for each 128 of K.
//
// Tensor cores sum FP8 products with fewer bits than f32, so each step starts from zero and joins the total in ordinary
// registers, as total + (a_scale * b_scale) * step. Every variant does just that, and so gives the same bits.
//
// Adding a slab takes nearly as long as multiplying it, and all else that a warp does counts against the rest. So the
// loop is unrolled over a chunk of scales, and its bookkeeping runs while wgmmas do.
#pragma once

#include "cuda/kernels/hopper/store_tma.cuh"

/// The scale of each of a thread's sums in one slab and step.
template <int kColumns>
struct StepScales {
    static constexpr int kColumnScales = kSwapped ? kColumns / 4 : kBScaleEntries;
    float of_row[2];
    float of_column[smm_most(kColumnScales, 1)];

    __device__ __forceinline__ StepScales(const ScaleChunk &chunk, int word, int first_row) {
        if constexpr (!kHasScales) {
            return;
        }
        const float *rows = (kSwapped ? chunk.b[word] : chunk.a[word]) + first_row + Consumer::slab_row();
        of_row[0] = rows[0];
        of_row[1] = rows[8];
#pragma unroll
        for (int i = 0; i < kColumnScales; i += kSwapped ? 2 : 1) {
            if constexpr (kSwapped) {
                const float2 pair = reinterpret_cast<const float2 *>(chunk.a[word])[2 * i + smm_lane() % 4];
                of_column[i] = pair.x;
                of_column[i + 1] = pair.y;
            } else {
                of_column[i] = chunk.b[word][i];
            }
        }
    }

    __device__ __forceinline__ void add(const float (&step_sums)[kColumns / 2], float *sums) const {
#pragma unroll
        for (int i = 0; i < kColumns / 2; i++) {
            if constexpr (kHasScales) {
                const float scale =
                    of_row[i / 2 % 2] * of_column[kSwapped ? i / 4 * 2 + i % 2 : 2 * i / kColumnsPerBScale];
                sums[i] = fmaf(scale, step_sums[i], sums[i]);
            } else {
                sums[i] += step_sums[i];
            }
        }
    }
};

/// One tile of at least one step.
template <typename Form, int kActive>
class Fp8Loop {
  public:
    __device__ __forceinline__ Fp8Loop(Consumer &consumer, TileSender &sender, Sums &sums)
        : consumer_(consumer), sender_(sender), sums_(sums) {}

    __device__ __forceinline__ void run(int steps) {
        if constexpr (kTwoSets) {
            run_with_two_sets(steps);
        } else {
            run_with_one_set(steps);
        }
    }

  private:
    static constexpr int kActiveSlabs = kSwapped ? 1 : kActive;
    static constexpr int kColumns = kSwapped ? kActive * kPartRows : kWidth;
    using StepSums = float[kColumns / 2];
    static constexpr int kSpareRegisters = kSwapped ? kWidth / 4 + 40 : 40;
    static constexpr bool kTwoSets =
        kSlabs == 1 && 3 * kWidth / 2 + kSpareRegisters <= kConsumerRegisters && kWidth > 64;

    __device__ __forceinline__ void start(int slab, StepSums &step_sums) {
        const uint32_t left = (kSwapped ? kAStageBytes : 0) + slab * kConsumers * 64 * kBoxBytes;
        const uint32_t right = kSwapped ? 0 : kAStageBytes;
        smm_wgmma_fence();
#pragma unroll
        for (int k = 0; k < kTileK; k += kWgmmaBytes) {
            Wgmma<kColumns>::template from_shared<Form>(step_sums, consumer_.own_descriptor(left + k),
                                                        consumer_.descriptor(right + k), k > 0);
        }
        smm_wgmma_commit();
    }

    __device__ __forceinline__ void finish(StepSums &step_sums) {
        smm_wgmma_wait<0>();
        smm_pin_registers<kColumns / 2>(step_sums);
    }

    __device__ __forceinline__ StepScales<kColumns> read_scales(int slab, int word) {
        if (slab == 0 && word == 0) {
            consumer_.next_chunk();
        }
        return {consumer_.chunk(), word, consumer_.part_of(slab) * 64};
    }

    /// Each slab is multiplied, then added. Meanwhile the tensor cores work for another consumer.
    __device__ __forceinline__ void take_step(int word) {
        consumer_.wait_for_stage();
#pragma unroll
        for (int slab = 0; slab < kActiveSlabs; slab++) {
            const bool ends_step = slab == kActiveSlabs - 1;
            StepSums step_sums;
            start(slab, step_sums);
            const StepScales<kColumns> scales = read_scales(slab, word);
            const uint32_t slot = ends_step ? consumer_.next_stage() : 0;
            if (ends_step) {
                sender_.send_box();
            }
            finish(step_sums);
            if (ends_step) {
                consumer_.release_stage(slot);
            }
            scales.add(step_sums, sums_[slab]);
        }
    }

    __device__ __forceinline__ void run_with_one_set(int steps) {
        take_step(0);
        for (int step = 0;; step += kChunkWords) {
#pragma unroll
            for (int i = 1; i <= kChunkWords; i++) {
                if (step + i == steps) {
                    return;
                }
                take_step(i % kChunkWords);
            }
        }
    }

    /// Multiplies a step into `step_sums`, and calls `meanwhile`.
    template <typename Meanwhile>
    __device__ __forceinline__ void multiply_step(StepSums &step_sums, Meanwhile meanwhile) {
        consumer_.wait_for_stage();
        start(0, step_sums);
        // This passes at once. Its branch keeps ptxas from moving what follows in between the wgmmas, which stalls
        // them.
        consumer_.stages.wait_full();
        meanwhile();
        const uint32_t slot = consumer_.next_stage();
        sender_.send_box();
        finish(step_sums);
        consumer_.release_stage(slot);
    }

    /// Adds the step with this word of scales, while multiplying the next if there is one. Returns whether there was.
    template <int kWord>
    __device__ __forceinline__ bool add_step(StepSums &done, StepSums &next, bool is_last) {
        const auto add = [&] {
            read_scales(0, kWord).add(done, sums_[0]);
            smm_pin_registers<kColumns / 2>(sums_[0]);
        };
        if (is_last) {
            add();
            // Merging the words' last steps, which are alike, would make the compiler keep both sets in memory.
            asm volatile("// word %0" : : "n"(kWord) : "memory");
            return false;
        }
        multiply_step(next, add);
        return true;
    }

    /// Where registers hold two steps' sums, one step is added while the next is multiplied.
    __device__ __forceinline__ void run_with_two_sets(int steps) {
        static_assert(kChunkWords == 4);
        StepSums even;
        StepSums odd;
        multiply_step(even, [] {});
        while (add_step<0>(even, odd, steps == 1) && add_step<1>(odd, even, steps == 2) &&
               add_step<2>(even, odd, steps == 3) && add_step<3>(odd, even, steps == 4)) {
            steps -= kChunkWords;
        }
    }

    Consumer &consumer_;
    TileSender &sender_;
    Sums &sums_;
};

/// Calls `function` with `type` as a Constant; a variant that fixes the type gets that one loop alone.
template <smm_type kFixed, typename Function>
static __device__ __forceinline__ void smm_with_fp8_type(smm_type type, Function function) {
    constexpr bool kAny = kFixed == SMM_TYPE_NONE;
    smm_with_constant<kAny ? SMM_TYPE_E4M3 : kFixed, kAny ? SMM_TYPE_E5M2 : kFixed>(type, function);
}

template <int kActive>
static __device__ __forceinline__ void smm_main_loop_fp8(const smm_hopper_params &params, Consumer &consumer,
                                                         TileSender &sender, int steps, Sums &sums) {
    smm_with_fp8_type<kAType>(params.a_type, [&](auto a) {
        smm_with_fp8_type<kBType>(params.b_type, [&](auto b) {
            constexpr auto kA = static_cast<smm_type>(decltype(a)::value);
            constexpr auto kB = static_cast<smm_type>(decltype(b)::value);
            using Form = WgmmaForm<kSwapped ? kB : kA, kSwapped ? kA : kB>;
            Fp8Loop<Form, kActive>(consumer, sender, sums).run(steps);
        });
    });
}
