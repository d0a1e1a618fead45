// The main loop for MXFP4 and MXFP8 on the FP8 tensor cores. A comes from SMM_PREPASS_FOLD, as e4m3 with one scale to a
// row. B takes the 64-row side of wgmma, and is folded on its way there, with one scale to a row and step.
//
// As for FP8, each step starts from zero and joins the total in ordinary registers. A's scales wait for the last one.
// From the first step that either operand cannot be folded for, a warpgroup takes the rest of its tile block by block.
#pragma once

#include "cuda/hopper/device/loop_blockwise.cuh"

/// A batch is the four wgmmas of one step for one piece of the columns.
template <int kActiveParts>
class FoldLoop {
  public:
    __device__ __forceinline__ FoldLoop(Consumer &consumer, const FoldPlaces &places, Sums &sums)
        : consumer_(consumer), places_(places), sums_(sums) {}

    /// Takes steps for as long as they fold, given the first. Returns how many are left.
    __device__ __forceinline__ int run(FoldedStep &first, int steps) const {
        FoldedStep second = {};  // Left undefined, it would hold its registers throughout the kernel.
#pragma unroll 1
        while (kFoldsAhead ? take(first, second, --steps) && take(second, first, --steps)
                           : take(first, first, --steps)) {
        }
        return steps;
    }

  private:
    static constexpr int kColumns = kActiveParts * kPartRows;
    /// Where registers allow, the next step is folded while this one's batches run.
    static constexpr bool kFoldsAhead = kColumns <= 192;
    /// As few as registers allow, since each wgmma from registers takes many issue slots.
    static constexpr int kPieces = kColumns <= 160 ? 1 : 2;
    static constexpr int kPieceColumns = kColumns / kPieces;
    using Batch = float[kPieceColumns / 2];

    struct Stage {
        uint64_t a;  ///< Its descriptor.
        uint32_t slot;
    };

    template <int kPiece>
    __device__ __forceinline__ void start(const FoldedStep &step, const Stage &stage, Batch &batch) const {
        using Form = WgmmaForm<SMM_TYPE_E4M3, SMM_TYPE_E4M3>;
        smm_wgmma_fence();
#pragma unroll
        for (int slice = 0; slice < kSlices; slice++) {
            const uint32_t offset = kPiece * kPieceColumns * kBoxBytes + slice * kWgmmaBytes;
            Wgmma<kPieceColumns>::template from_registers<Form>(batch, step.fragments[slice], stage.a + offset / 16,
                                                                slice > 0);
        }
        smm_wgmma_commit();
    }

    /// Waits for a batch and adds it to the total. The last frees the stage.
    template <int kPiece>
    __device__ __forceinline__ void add(const FoldedStep &step, const Stage &stage, Batch &batch) const {
        constexpr int kCount = kPieceColumns / 2;
        smm_wgmma_wait<0>();
        smm_pin_registers<kCount>(batch);
        if (kPiece == kPieces - 1) {
            consumer_.release_stage(stage.slot);
        }
        float *sums = sums_[0] + kPiece * kPieceColumns / 2;
#pragma unroll
        for (int i = 0; i < kCount; i++) {  // A row at a time, so that its scale is read once.
            const int row = i / (kCount / 2);
            const int index = i % (kCount / 2) / 2 * 4 + 2 * row + i % 2;
            sums[index] = fmaf(step.row_scales[row], batch[index], sums[index]);
        }
        smm_pin_registers<kCount>(sums);
    }

    /// Ends the batch that runs, if another follows it, and starts that.
    __device__ __forceinline__ void start_last(const FoldedStep &step, const Stage &stage, Batch &batch) const {
        if constexpr (kPieces == 2) {
            add<0>(step, stage, batch);
            start<1>(step, stage, batch);
        }
    }

    /// Multiplies a step. Returns whether there is another, and it has been folded into `next`.
    __device__ __forceinline__ bool take(const FoldedStep &step, FoldedStep &next, int steps_after) const {
        const Stage stage = {consumer_.descriptor(kBStageBytes), consumer_.next_stage()};
        Batch batch;
        if (!kFoldsAhead || steps_after == 0) {
            start<0>(step, stage, batch);
            start_last(step, stage, batch);
            add<kPieces - 1>(step, stage, batch);
            if (steps_after == 0) {
                return false;
            }
        } else {
            start<0>(step, stage, batch);
        }
        consumer_.wait_for_stage(smm_stage_bytes(kActiveParts));
        Folder folder(consumer_, places_);
        if constexpr (kFoldsAhead) {
            start_last(step, stage, batch);
        }
        const bool is_folded = smm_finish_folding(folder, consumer_, places_, next);
        if constexpr (kFoldsAhead) {
            add<kPieces - 1>(step, stage, batch);
        }
        return is_folded;
    }

    Consumer &consumer_;
    const FoldPlaces &places_;
    Sums &sums_;
};

/// `with_active_count(loop)` clears the sums, and calls `loop` with the tile's parts as a Constant.
template <typename WithActiveCount>
static __device__ __forceinline__ void smm_main_loop_fold(const smm_hopper_params &params, Consumer &consumer,
                                                          const Work &work, WithActiveCount with_active_count,
                                                          Sums &sums) {
    const FoldPlaces places(params, consumer, work.column);
    int steps_left = work.steps;
    bool folds = false;
    FoldedStep first = {};
    if (steps_left > 0) {
        const FoldedRows rows(params, work);
        consumer.wait_for_stage(smm_stage_bytes(smm_parts_of(work.rows)));
        Folder folder(consumer, places);
        folds = smm_finish_folding(folder, consumer, places, first);
        folds = consumer.all(folds && rows.are_folded());
        rows.share_references(consumer);
    }
    with_active_count([&](auto count) __attribute__((always_inline)) {
        if (folds) {
            steps_left = FoldLoop<decltype(count)::value>(consumer, places, sums).run(first, steps_left);
            consumer.meet();
#pragma unroll
            for (int i = 0; i < decltype(count)::value * kPartRows / 2; i++) {
                const float2 references = FoldedRows::read(consumer, 0, i / 4);
                sums[0][i] *= i % 2 == 0 ? references.x : references.y;
            }
        }
    });
    if (__builtin_expect(steps_left > 0, false)) {
        smm_main_loop_blockwise(params, consumer, places, work, work.steps - steps_left, sums);
    }
}
