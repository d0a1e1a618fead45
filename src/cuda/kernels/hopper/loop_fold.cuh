// The main loop for MXFP4 and MXFP8 at the FP8 rate. A comes from SMM_PREPASS_FOLD, as e4m3 with one scale to a row.
// B takes the 64-row side of wgmma, and is folded on its way there, with one scale to a row and step.
//
// As for FP8, each step starts from zero and joins the total in ordinary registers. A's scales wait for the last one.
// From the first step that either operand cannot be folded for, a warpgroup takes the rest of its tile block by block.
#pragma once

#include "cuda/kernels/hopper/loop_blockwise.cuh"

#define SMM_STR2(x) #x
#define SMM_STR(x) SMM_STR2(x)
constexpr char kName[] = SMM_STR(SMM_KERNEL_NAME);
constexpr char kExperiment = kName[sizeof kName - 2];

/// A batch is the four wgmmas of one step for one piece of the columns.
template <int kActiveParts>
class FoldLoop {
  public:
    __device__ __forceinline__ FoldLoop(Consumer &consumer, const FoldPlaces &places,
                                        Sums &sums)
        : consumer_(consumer), places_(places), sums_(sums) {}

    /// Takes steps for as long as they fold, given the first. Returns how many are left.
    __device__ __forceinline__ int run(FoldedStep &first, int steps) {
        FoldedStep second = {};  // Left undefined, it would hold its registers throughout the kernel.
        if constexpr (kFoldsAhead) {
#pragma unroll 1
            while (take_step(first, second, --steps) && take_step(second, first, --steps)) {
            }
        } else {
#pragma unroll 1
            while (take_step(first, first, --steps)) {
            }
        }
        return steps;
    }

  private:
    static constexpr int kColumns = kActiveParts * kPartRows;
    /// Where registers allow, the next step is folded while this one's last batch runs.
    static constexpr bool kFoldsAhead = kExperiment == 'a' ? kColumns <= 128 : kExperiment == 'b' || kColumns <= 192;
    static constexpr int kPieces = kColumns <= 128 ? 1 : kColumns == 256 ? (kFoldsAhead ? 4 : 2) : kFoldsAhead ? 2 : 1;
    static constexpr int kPieceColumns = kColumns / kPieces;
    static constexpr int kCount = kPieceColumns / 2;

    __device__ __forceinline__ void start(const FoldedStep &step, int piece, float (&batch)[kCount]) const {
        using Form = WgmmaForm<SMM_TYPE_E4M3, SMM_TYPE_E4M3>;
        const uint32_t a = kBStageBytes + piece * kPieceColumns * kBoxBytes;
        smm_wgmma_fence();
#pragma unroll
        for (int slice = 0; slice < kSlices; slice++) {
            Wgmma<kPieceColumns>::template from_registers<Form>(
                batch, step.fragments[slice], consumer_.descriptor(a + slice * kWgmmaBytes), slice > 0);
        }
        smm_wgmma_commit();
    }

    __device__ __forceinline__ bool fold_next(FoldedStep &next) const {
        consumer_.wait_for_stage(smm_stage_bytes(kActiveParts));
        return consumer_.all(smm_fold_weights(consumer_, places_, next));
    }

    /// Returns whether there is a next step, and it has been folded.
    __device__ __forceinline__ bool take_step(const FoldedStep &step, FoldedStep &next, int steps_after) const {
        bool goes_on = false;
#pragma unroll
        for (int piece = 0; piece < kPieces; piece++) {
            const bool is_last = piece == kPieces - 1;
            float batch[kCount];
            start(step, piece, batch);
            const uint32_t slot = is_last ? consumer_.next_stage() : 0;
            if (kFoldsAhead && is_last && steps_after > 0) {
                goes_on = fold_next(next);
            }
            smm_wgmma_wait<0>();
            smm_pin_registers<kCount>(batch);
            if (is_last) {
                consumer_.release_stage(slot);
            }
            float *sums = sums_[0] + piece * kCount;
#pragma unroll
            for (int i = 0; i < kCount; i++) {
                sums[i] = fmaf(step.row_scales[i / 2 % 2], batch[i], sums[i]);
            }
            smm_pin_registers<kCount>(sums);
        }
        return kFoldsAhead ? goes_on : steps_after > 0 && fold_next(next);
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
        folds = smm_fold_weights(consumer, places, first);
        folds = consumer.all(folds && rows.are_folded());
        rows.share_references(consumer);
    }
    with_active_count([&](auto count) {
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
