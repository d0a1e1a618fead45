// The main loop for integer weights in groups, and 16-bit A. As in loop_decode.cuh, B is decoded on its way into wgmma.
//
// No 16-bit type holds a weight times its scale. So the weights go in as whole numbers, less their zero point, which is
// exact; each unit of K is summed from zero, and joins an f32 total times its scale, and that of A if it has one.
#pragma once

#include "cuda/hopper/device/group_scales.cuh"

/// A thread's codes in one step: eight of each of its two rows, for each 32 of K.
class StepIntegers {
  public:
    __device__ __forceinline__ explicit StepIntegers(const Consumer &consumer) {
#pragma unroll
        for (int run = 0; run < kRuns; run++) {
            const uint32_t lane = smm_lane();
            const uint32_t row =
                consumer.index * 64 + (kBBits == 4 ? 16 * consumer.warp + lane % 16 : consumer.slab_row);
            const uint32_t plain = row * kBRowBytes + (kBBits == 4    ? 16 * (2 * run + lane / 16)
                                                       : kTakesEights ? 8 * (8 * run + lane % 4)
                                                                      : 16 * (4 * run + lane % 4));
            places_[run] = smm_kept(plain ^ (plain / 128 % (kBRowBytes / 16) * 16));
        }
    }

    __device__ __forceinline__ void load(const Consumer &consumer) {
        const unsigned char *stage = smm_shared().stages + consumer.stage_start();
#pragma unroll
        for (int run = 0; run < kRuns; run++) {
            if constexpr (kBBits == 4) {
                smm_ldmatrix_x4(smm_shared_address(stage) + places_[run], words_[run][0]);
            } else if constexpr (kTakesEights) {
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const int row = i / 2;
                    const int half = i % 2;
                    *reinterpret_cast<uint2 *>(&words_[run][row][2 * half]) =
                        *reinterpret_cast<const uint2 *>(stage + (places_[run] ^ 32 * half) + 8 * row * kBRowBytes);
                }
            } else {
#pragma unroll
                for (int row = 0; row < 2; row++) {
                    *reinterpret_cast<uint4 *>(words_[run][row]) =
                        *reinterpret_cast<const uint4 *>(stage + places_[run] + 8 * row * kBRowBytes);
                }
            }
        }
    }

    /// Makes the left operands of the step's wgmmas from `first` on. They are zeros unless `is_in_unit`.
    template <int kCount>
    __device__ __forceinline__ void decode(int first, uint32_t addends, bool is_in_unit,
                                           uint32_t (&fragments)[kCount][4]) const {
#pragma unroll
        for (int i = 0; i < kCount; i += 2) {
            const auto &run = words_[(first + i) / 4];
            const int half = (first + i) / 2 % 2;
#pragma unroll
            for (int row = 0; row < 2; row++) {
                uint32_t pairs[4];
                Integers::decode(kBBits == 4 ? &run[0][2 * half + row] : &run[row % kLoads][2 * half],
                                 smm_repeat_half(addends, row), pairs);
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    fragments[i + j / 2][j % 2 * 2 + row] = is_in_unit ? pairs[j] : 0;
                    asm volatile("" : "+r"(fragments[i + j / 2][j % 2 * 2 + row]) : : "memory");
                }
            }
        }
    }

  private:
    static constexpr bool kTakesEights = smm_hopper_takes_eights(kLoop, kBType);
    static constexpr int kRuns = kTileK / 64;
    static constexpr int kLoads = Integers::kWordsForEight;
    uint32_t places_[kRuns];
    alignas(16) uint32_t words_[kRuns][kLoads][4];
};

/// A batch of wgmmas is decoded while the one before it runs. Where registers allow, so is a unit added to the total.
/// No wgmma runs at the loop's end, or ptxas would serialise them all.
template <int kActiveParts>
static __device__ __forceinline__ void smm_main_loop_groups(const smm_hopper_params &params, Consumer &consumer,
                                                            const Work &work, int steps, Sums &sums) {
    constexpr smm_type kType = kAType == SMM_TYPE_F16 ? SMM_TYPE_F16 : SMM_TYPE_BF16;
    constexpr int kCount = kActiveParts * kPartRows / 2;
    // Each wgmma mixes the codes of 32 along K. So two units of 16 take turns at the same two, each with the lanes that
    // hold its codes.
    constexpr int kTurns = kUnitK == 16 ? 2 : 1;
    constexpr int kUnitWgmmas = kTurns * kUnitK / 16;
    constexpr int kBatchWgmmas = smm_least(kUnitWgmmas, 4);
    constexpr int kUnitBatches = kUnitWgmmas / kBatchWgmmas;
    constexpr int kBatches = kStepUnits * kUnitBatches;
    constexpr int kSets = kStepUnits > 1 && 3 * kCount + 84 <= kConsumerRegisters ? 2 : 1;
    GroupScales scales(params, consumer, work);
    StepIntegers weights(consumer);
    uint32_t fragments[2][kBatchWgmmas][4] = {};
    UnitScales decoded = {};
    const auto prepare = [&](int step, int batch) {
        if (batch == 0) {
            consumer.wait_for_stage(smm_stage_bytes(kActiveParts));
            weights.load(consumer);
        }
        if (batch % kUnitBatches == 0) {
            decoded = scales.take(step, batch / kUnitBatches);
        }
        const bool is_in_unit = kTurns == 1 || smm_lane() % 4 / 2 == batch % 2;
        weights.decode(batch / kTurns * kBatchWgmmas, decoded.addends, is_in_unit, fragments[batch % 2]);
    };
    const auto add = [&](float(&unit_sums)[kCount], const UnitScales &unit, uint32_t slot) {
        smm_pin_registers<kCount>(unit_sums);
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            const float of_b = unit.of_rows[i / 2 % 2];
            if constexpr (kScalesInStages) {
                sums[0][i] = fmaf(smm_a_scale_of_sum(slot, i), of_b * unit_sums[i], sums[0][i]);
            } else {
                sums[0][i] = fmaf(of_b, unit_sums[i], sums[0][i]);
            }
        }
        smm_pin_registers<kCount>(sums[0]);
    };
    if (steps > 0) {
        prepare(0, 0);
    }
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        float sets[kSets][kCount];
        UnitScales running = {};
        uint32_t slot = 0;
#pragma unroll
        for (int batch = 0; batch < kBatches; batch++) {
            const int unit = batch / kUnitBatches;
            const bool follows_unit = batch % kUnitBatches == 0 && unit > 0;
            if (kSets == 1 && follows_unit) {
                smm_wgmma_wait<0>();
                add(sets[0], running, consumer.slot());
            }
            smm_wgmma_fence();
#pragma unroll
            for (int i = batch / kTurns * kBatchWgmmas; i < (batch / kTurns + 1) * kBatchWgmmas; i++) {
                const int a = kBStageBytes + i / 4 * smm_a_box_pitch(kActiveParts) + i % 4 * kWgmmaBytes;
                Wgmma<2 * kCount>::template from_registers<WgmmaForm<kType, kType>>(
                    sets[unit % kSets], fragments[batch % 2][i % kBatchWgmmas], consumer.descriptor(a),
                    i % kUnitWgmmas > 0);
            }
            smm_wgmma_commit();
            smm_wgmma_wait<1>();
            if (kSets == 2 && follows_unit) {
                add(sets[(unit - 1) % kSets], running, consumer.slot());
            }
            running = decoded;
            if (batch + 1 < kBatches) {
                prepare(step, batch + 1);
            } else {
                slot = consumer.next_stage();
                if (step + 1 < steps) {
                    prepare(step + 1, 0);
                }
            }
        }
        smm_wgmma_wait<0>();
        if constexpr (!kScalesInStages) {
            consumer.release_stage(slot);
        }
        add(sets[(kStepUnits - 1) % kSets], running, slot);
        if constexpr (kScalesInStages) {
            __syncwarp();
            consumer.release_stage(slot);
        }
    }
}
