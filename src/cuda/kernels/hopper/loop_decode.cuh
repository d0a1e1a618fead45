// The main loop for quantised B and 16-bit A. B takes the 64-row side of wgmma, which may come from registers, and is
// decoded on its way there, so that no expanded copy ever exists.
//
// K goes by in runs of 64. Of each of its two rows a thread decodes 16 neighbouring elements, which share a scale; A
// has been reordered to match (SMM_PREPASS_EXPAND). Half a run is decoded while the half before it is multiplied.
// One-byte scales are multiplied into the weights, exactly. f32 scales join the sums every 128 of K, as for FP8.
#pragma once

#include "cuda/kernels/decoders.cuh"
#include "cuda/kernels/hopper/store_tma.cuh"

constexpr int kRunK = 64;
using Decoder = WeightDecoder<kBType, kBScaleType>;

/// A thread's 16 elements of one row in one run.
struct alignas(8 * Decoder::kWordsForEight) PackedRun {
    uint32_t words[2 * Decoder::kWordsForEight];
};

static __device__ __forceinline__ PackedRun smm_read_packed(uint32_t slot, int row, int run) {
    const uint32_t plain = row * kBRowBytes + (run * 4 + smm_lane() % 4) * sizeof(PackedRun);
    const uint32_t swizzled = plain ^ (plain / 128 % (kBRowBytes / 16) * 16);
    return *reinterpret_cast<const PackedRun *>(smm_shared().stages[slot] + kAStageBytes + swizzled);
}

static __device__ __forceinline__ uint32_t smm_read_byte_scale(const smm_hopper_params &params, const ScaleChunk &chunk,
                                                               int row, int run_in_chunk) {
    const int k_shift = kBScaleType == SMM_TYPE_E4M3 ? 0 : params.b_scales.k_shift;
    const uint32_t block = static_cast<uint32_t>(run_in_chunk * 4 + smm_lane() % 4) >> k_shift;
    return reinterpret_cast<const unsigned char *>(&chunk.b[block / 4][row])[block % 4];
}

/// The left operands of two wgmmas.
struct HalfRun {
    uint32_t fragments[2][4];

    __device__ __forceinline__ void decode(const PackedRun (&packed)[2], const uint32_t (&scales)[2], int half) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            uint32_t pairs[4];
            Decoder::decode(packed[row].words + half * Decoder::kWordsForEight, scales[row], pairs);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                fragments[i / 2][i % 2 * 2 + row] = pairs[i];
            }
        }
        // Without this the compiler may finish the decoding between the wgmmas, which stalls them.
#pragma unroll
        for (int i = 0; i < 8; i++) {
            asm volatile("" : "+r"(fragments[i / 4][i % 4]) : : "memory");
        }
    }

    template <int kColumns>
    __device__ __forceinline__ void multiply(float *sums, const Consumer &consumer, int index, bool accumulate) const {
        using Form = WgmmaForm<SMM_TYPE_BF16, SMM_TYPE_BF16>;
#pragma unroll
        for (int i = 0; i < 2 * kATerms; i++) {
            const int box = index / 2 * kATerms + i / 2;
            const uint64_t a = consumer.descriptor(box * kTileM * kBoxBytes + (index % 2 * 2 + i % 2) * kWgmmaBytes);
            Wgmma<kColumns>::template from_registers<Form>(sums, fragments[i % 2], a, accumulate || i > 0);
        }
    }
};

/// Halves that are decoded together. Fewer, larger batches stall less, where a step has two of them and registers
/// allow.
constexpr int kBatchHalves = kTileK >= 2 * kRunK && kConsumerRegisters - kWidth / (kByteScales ? 2 : 1) >= 104 ? 2 : 1;

template <int kActiveParts>
static __device__ __forceinline__ void smm_main_loop_decode(const smm_hopper_params &params, Consumer &consumer,
                                                            TileSender &sender, int steps, Sums &sums) {
    constexpr int kColumns = kActiveParts * kPartRows;
    constexpr int kRuns = kTileK / kRunK;
    const int row = consumer.index * 64 + Consumer::slab_row();
    float step_sums[kByteScales ? 1 : kColumns / 2];
    float *const target = kByteScales ? sums[0] : step_sums;
    HalfRun batches[2][kBatchHalves];
    uint32_t running_slot = 0;
    smm_pin_registers<kColumns / 2>(sums[0]);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        consumer.wait_for_scales(step);
        consumer.wait_for_stage();
        const uint32_t slot = consumer.stages.slot;
        PackedRun packed[kRuns][2];
        uint32_t codes[kRuns][2] = {};
#pragma unroll
        for (int i = 0; i < 2 * kRuns; i++) {
            packed[i / 2][i % 2] = smm_read_packed(slot, row + i % 2 * 8, i / 2);
            if constexpr (kByteScales) {
                codes[i / 2][i % 2] =
                    smm_read_byte_scale(params, consumer.chunk(), row + i % 2 * 8, step % kChunkSteps * kRuns + i / 2);
            }
        }
#pragma unroll
        for (int first = 0; first < 2 * kRuns; first += kBatchHalves) {
            HalfRun *batch = batches[first / kBatchHalves % 2];
#pragma unroll
            for (int half = first; half < first + kBatchHalves; half++) {
                const uint32_t scales[2] = {Decoder::prepare_scale(codes[half / 2][0]),
                                            Decoder::prepare_scale(codes[half / 2][1])};
                batch[half - first].decode(packed[half / 2], scales, half % 2);
            }
            smm_wgmma_fence();
#pragma unroll
            for (int half = first; half < first + kBatchHalves; half++) {
                batch[half - first].multiply<kColumns>(target, consumer, half, kByteScales || half > 0);
            }
            smm_wgmma_commit();
            smm_wgmma_wait<1>();
            if (kByteScales && first == 0 && step > 0) {
                consumer.release_stage(running_slot);
            }
        }
        running_slot = consumer.next_stage();
        sender.send_box();
        if constexpr (!kByteScales) {
            const float *scales = consumer.chunk().b[step % kChunkSteps] + row;
            const float scale[2] = {scales[0], scales[8]};
            smm_wgmma_wait<0>();
            smm_pin_registers<kColumns / 2>(step_sums);
            consumer.release_stage(slot);
#pragma unroll
            for (int i = 0; i < kColumns / 2; i++) {
                sums[0][i] = fmaf(scale[i / 2 % 2], step_sums[i], sums[0][i]);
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
