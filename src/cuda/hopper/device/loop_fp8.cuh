// The FP8 main loops, with an f32 scale for each 128 of K.
//
// Tensor cores sum FP8 products with fewer bits than f32, so each step starts from zero and joins the total in ordinary
// registers, as total + (a_scale * b_scale) * step. Every variant does just that, and so gives the same bits.
//
// Adding takes about as long as multiplying, so the tensor cores need other work meanwhile: that of two more consumers,
// or this one's next batch, in a second set of registers. Any other instruction in the loop costs its time in full.
#pragma once

#include "cuda/hopper/device/consumer.cuh"

/// The scale of each of a thread's sums in one slab and step. With kPaired, odd columns have scales of their own.
template <int kColumns, bool kPaired>
class StepScales {
  public:
    /// `rows` are the offsets of this thread's two, among the scales of the operand on the 64-row side.
    __device__ __forceinline__ void read(const unsigned char *of_a, const float *of_b, const int (&rows)[2]) {
        if constexpr (kHasScales) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                of_row_[i] = kSwapped ? of_b[rows[i]] : *reinterpret_cast<const float *>(of_a + rows[i]);
            }
#pragma unroll
            for (int i = 0; i < kColumnScales; i += kSwapped ? 2 : 1) {
                if constexpr (kSwapped) {
                    const float2 pair = reinterpret_cast<const float2 *>(of_a)[2 * i + smm_lane() % 4];
                    of_column_[i] = pair.x;
                    of_column_[i + 1] = pair.y;
                } else {
                    of_column_[i] = of_b[i];
                }
            }
        }
    }

    /// Adds `step_sums` to the slab's sums from `first` on.
    template <int kCount>
    __device__ __forceinline__ void add(const float (&step_sums)[kCount], float *sums, int first) const {
#pragma unroll
        for (int i = first; i < first + kCount; i++) {
            if constexpr (kHasScales) {
                const int entry = kSwapped ? i / 4 : i / 4 * 8 / kColumnsPerBScale;
                const float scale = of_row_[i / 2 % 2] * of_column_[kSwapped || kPaired ? 2 * entry + i % 2 : entry];
                sums[i] = fmaf(scale, step_sums[i - first], sums[i]);
            } else {
                sums[i] += step_sums[i - first];
            }
        }
        smm_pin_registers<kCount>(sums + first);
    }

  private:
    static constexpr int kColumnScales = kSwapped ? kColumns / 4 : kBScaleEntries << kPaired;
    float of_row_[2];
    float of_column_[smm_most(kColumnScales, 1)];
};

/// What StepScales::read() takes for each slab.
struct ScaleRows {
    int of_slab[kSlabs][2];

    __device__ __forceinline__ ScaleRows(const smm_hopper_params &params, const Consumer &consumer) {
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; i++) {
            const int row = consumer.part_of(i / 2) * 64 + consumer.slab_row + i % 2 * 8;
            of_slab[i / 2][i % 2] =
                smm_kept(kSwapped ? smm_b_scale_entry(params, row) : row * consumer.scales.row_bytes());
        }
    }
};

/// A batch is the four wgmmas of one step for one piece of a slab.
template <typename Form, int kActive, bool kPaired>
class Fp8Loop {
  public:
    __device__ __forceinline__ Fp8Loop(const ScaleRows &rows, Consumer &consumer, Sums &sums)
        : rows_(rows), consumer_(consumer), sums_(sums) {}

    __device__ __forceinline__ void run(int steps) {
#pragma unroll 1
        for (; steps >= kStepsAtOnce; steps -= kStepsAtOnce) {
            take_steps<kStepsAtOnce>();
        }
#pragma unroll 1
        for (; kStepsAtOnce > 1 && steps > 0; steps--) {
            take_steps<1>();
        }
    }

  private:
    static constexpr int kActiveSlabs = kSwapped ? 1 : kActive;
    static constexpr int kColumns = kSwapped ? kActive * kPartRows : kWidth;
    static constexpr int kSpareRegisters = kSwapped ? kWidth / 4 + 24 : 32;
    /// Two consumers of a narrow tile wait for shared memory more than for each other, and are quicker with one set.
    static constexpr bool kWantsTwoSets = kSlabs == 1 && kConsumers < (kSwapped || kWidth > 64 ? 3 : 2);
    static constexpr int kPieces = kWantsTwoSets && !kSwapped && kWidth > 128 ? 2 : 1;
    static constexpr int kPieceColumns = kColumns / kPieces;
    static constexpr int kSets =
        kWantsTwoSets && kWidth / 2 + kWidth / kPieces + kSpareRegisters <= kConsumerRegisters ? 2 : 1;
    /// No wgmma may be running at a loop's end, or ptxas serialises them all. The pause there is for others to fill.
    static constexpr int kStepsAtOnce = kSets == 1                                       ? 1
                                        : kConsumers == 1 || (kPieces == 1 && !kSwapped) ? 4
                                                                                         : 2 / kPieces;
    static constexpr int kStepBatches = kActiveSlabs * kPieces;
    using BatchSums = float[kPieceColumns / 2];

    __device__ __forceinline__ void start(int slab, int piece, BatchSums &batch_sums) const {
        const uint32_t left = (kSwapped ? 0 : kBStageBytes) + slab * kTeamSize * 64 * kBoxBytes;
        const uint32_t right = (kSwapped ? kBStageBytes : 0) + piece * kPieceColumns * kBoxBytes;
        smm_wgmma_fence();
#pragma unroll
        for (int k = 0; k < kTileK; k += kWgmmaBytes) {
            Wgmma<kPieceColumns>::template from_shared<Form>(batch_sums, consumer_.own_descriptor(left + k),
                                                             consumer_.descriptor(right + k), k > 0);
        }
        smm_wgmma_commit();
    }

    template <int kSteps>
    __device__ __forceinline__ void take_steps() {
        constexpr int kBatches = kSteps * kStepBatches;
        BatchSums sets[kSets];
        StepScales<kColumns, kPaired> scales[2];
        const unsigned char *a_scales[kSteps];
        const float *b_scales[kSteps];
        uint32_t slots[kSteps];
#pragma unroll
        for (int started = 0; started < kBatches + kSets - 1; started++) {
            const int added = started - (kSets - 1);
            if (started < kBatches && started % kStepBatches == 0) {
                consumer_.wait_for_stage();
                a_scales[started / kStepBatches] = consumer_.scales.of_a();
                b_scales[started / kStepBatches] = consumer_.scales.of_b();
            }
            // A load that follows wgmmas queues behind them. Swapped, the scales are too many to read a batch early.
            const int read = kSwapped ? added : started;
            if (read >= 0 && read < kBatches && read % kPieces == 0) {
                scales[read / kPieces % 2].read(a_scales[read / kStepBatches], b_scales[read / kStepBatches],
                                                rows_.of_slab[slab_of(read)]);
            }
            if (started < kBatches) {
                start(slab_of(started), started % kPieces, sets[started % kSets]);
                if ((started + 1) % kStepBatches == 0) {
                    slots[started / kStepBatches] = consumer_.next_stage();
                }
            }
            if (added >= 0) {
                if (started < kBatches) {
                    smm_wgmma_wait<kSets - 1>();
                } else {
                    smm_wgmma_wait<0>();
                }
                smm_pin_registers<kPieceColumns / 2>(sets[added % kSets]);
                if ((added + 1) % kStepBatches == 0) {
                    consumer_.release_stage(slots[added / kStepBatches]);
                }
                scales[added / kPieces % 2].add(sets[added % kSets], sums_[slab_of(added)],
                                                added % kPieces * kPieceColumns / 2);
            }
        }
    }

    static __device__ __forceinline__ int slab_of(int batch) {
        return batch / kPieces % kActiveSlabs;
    }

    const ScaleRows &rows_;
    Consumer &consumer_;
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
                                                         const ScaleRows &rows, int steps, Sums &sums) {
    smm_with_fp8_type<kCastsA ? SMM_TYPE_E4M3 : kAType>(params.a_type, [&](auto a) {
        smm_with_fp8_type<kBType>(params.b_type, [&](auto b) {
            constexpr auto kA = static_cast<smm_type>(decltype(a)::value);
            constexpr auto kB = static_cast<smm_type>(decltype(b)::value);
            using Form = WgmmaForm<kSwapped ? kB : kA, kSwapped ? kA : kB>;
            smm_with_constant<0, kCanPairScales && !kSwapped>(params.b_scales.pair_shift, [&](auto paired) {
                Fp8Loop<Form, kActive, decltype(paired)::value>(rows, consumer, sums).run(steps);
            });
        });
    });
}
