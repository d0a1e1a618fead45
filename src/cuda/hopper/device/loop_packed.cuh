// The main loops for a packed B. A batch of wgmmas is decoded while the one before it runs.
//
// Where a weight times its scale fits in 16 bits, tensor cores keep the total. Of INT4's scales only relative ones do,
// and FP8 tensor cores keep too few bits, so elsewhere each unit of K is summed from zero and then joins an f32 total.
#pragma once

#include "cuda/hopper/device/packed_step.cuh"

template <int kActiveParts>
class PackedLoop {
  public:
    __device__ __forceinline__ PackedLoop(const smm_hopper_params &params, Consumer &consumer,
                                          const PackedPlaces &places, Sums &sums)
        : params_(params), consumer_(consumer), sums_(sums[0]), weights_(params, places) {}

    __device__ __forceinline__ void run(const Work &work, int steps) {
        uint32_t row_scales = 0x3F803F80;  // Two ones.
        if constexpr (smm_packing_is_mxfp4(kPacking) || kPacking == SMM_PACKING_INT4_G32) {
            const smm_packed_weights &packed = params_.packed;
            const int band = work.column / SMM_BAND_ROWS + consumer_.index;
            const uint32_t *of_band = packed.row_scales + work.group * packed.group_stride + band * SMM_BAND_PAIRS;
            const bool exists = smm_packing_is_mxfp4(kPacking) || packed.row_scales != nullptr;
            smm_load_global_if<uint32_t>(exists && band < packed.bands && steps > 0, of_band + threadIdx.x % 128 / 4,
                                         row_scales);
        }
        take_steps(steps);
        smm_pin_registers<kRows / 2>(sums_);
#pragma unroll
        for (int i = 0; i < kRows / 2; i++) {
            const float row_scale = __uint_as_float(i / 2 % 2 == 0 ? row_scales << 16 : row_scales & 0xFFFF0000);
            sums_[i] = __fmul_rn(sums_[i], row_scale * kPackedFactor);
        }
    }

  private:
    static constexpr int kRows = kActiveParts * kPartRows;
    static constexpr int kUnitK = kIsPacked && kPromotes ? smm_hopper_traits_of(kLoop).unit_k : kTileK;
    static constexpr int kBatchK = kTileK == 192 ? 96 : smm_least(smm_least(kUnitK, kTileK / 2), 64);
    static constexpr int kBatchWgmmas = kBatchK / kWgmmaK;
    static constexpr int kUnitBatches = kUnitK / kBatchK;
    static constexpr int kStepUnits = kTileK / kUnitK;

    /// A tall tile's unit is summed in two pieces of rows, from the same fragments. A second set of registers lets one
    /// piece or unit be added while the next is multiplied.
    static constexpr int kSpareRegisters = kConsumerRegisters - kRows / 2 - 8 * kBatchWgmmas - kTileK / 8 - 20;
    static constexpr int kPieces = kPromotes && kRows / 2 > kSpareRegisters ? 2 : 1;
    static constexpr int kPieceRows = kRows / kPieces;
    static constexpr int kSets = kStepUnits * kPieces > 1 && kPieceRows <= kSpareRegisters ? 2 : 1;

    /// Loads that follow a step's last wgmmas queue behind them. Only FP8's short batches gain by loading before.
    static constexpr bool kLoadsAhead = kPackedToFp8;

    __device__ __forceinline__ void load_step() {
        consumer_.wait_for_stage(smm_stage_bytes(kActiveParts));
        weights_.load(consumer_);
    }

    __device__ __forceinline__ void decode(int batch) {
        weights_.decode(batch * kBatchWgmmas, fragments_[batch % 2]);
    }

    __device__ __forceinline__ void multiply(uint64_t stage, int batch, int piece, float *sums) const {
        constexpr smm_type kHalf = kPackedToF16 ? SMM_TYPE_F16 : SMM_TYPE_BF16;
        using Form = WgmmaForm<kPackedToFp8 ? SMM_TYPE_E5M2 : kHalf, kPackedToFp8 ? SMM_TYPE_E4M3 : kHalf>;
        smm_wgmma_fence();
#pragma unroll
        for (int i = batch * kBatchWgmmas; i < (batch + 1) * kBatchWgmmas; i++) {
            const int a = i / 4 * smm_a_box_pitch(kActiveParts) + piece * kPieceRows * kBoxBytes + i % 4 * kWgmmaBytes;
            Wgmma<kPieceRows>::template from_registers<Form>(sums, fragments_[batch % 2][i % kBatchWgmmas],
                                                             stage + a / 16, !kPromotes || i % (kUnitK / kWgmmaK) > 0);
        }
        smm_wgmma_commit();
    }

    /// `scales` are INT4's, and `a_scales` the step's for the rows of A.
    __device__ __forceinline__ void add(float (&piece_sums)[kPieceRows / 2], int piece, uint32_t scales,
                                        const unsigned char *a_scales) {
        float *sums = sums_ + piece * kPieceRows / 2;
        const float2 of_b = smm_widen_scales(params_, scales);
        smm_pin_registers<kPieceRows / 2>(piece_sums);
#pragma unroll
        for (int i = 0; i < kPieceRows / 2; i++) {
            if constexpr (kAScaleEntries > 0) {
                const float2 of_a =
                    reinterpret_cast<const float2 *>(a_scales)[piece * kPieceRows / 2 + i / 4 * 4 + smm_lane() % 4];
                const float sum = kPackedToFp8 ? piece_sums[i] : (i / 2 % 2 == 0 ? of_b.x : of_b.y) * piece_sums[i];
                sums[i] = fmaf(i % 2 == 0 ? of_a.x : of_a.y, sum, sums[i]);
            } else {
                sums[i] = kPackedToFp8 ? sums[i] + piece_sums[i]
                                       : fmaf(i / 2 % 2 == 0 ? of_b.x : of_b.y, piece_sums[i], sums[i]);
            }
        }
        smm_pin_registers<kPieceRows / 2>(sums);
    }

    /// A job is one piece of one unit. No wgmma runs at the loop's end, or ptxas would serialise them all, or keep the
    /// fragments of every height of tile in registers at once.
    __device__ __forceinline__ void take_steps(int steps) {
        constexpr int kJobs = kStepUnits * kPieces;
        smm_pin_registers<kRows / 2>(sums_);
        if (steps > 0) {
            load_step();
            decode(0);
        }
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            const uint64_t stage = consumer_.descriptor(kBStageBytes);
            const unsigned char *a_scales = consumer_.scales.of_a();
            const uint32_t slot = consumer_.next_stage();
            float sets[kSets][kPieceRows / 2];
            uint32_t scales[kStepUnits];
#pragma unroll
            for (int unit = 0; unit < kStepUnits; unit++) {
                scales[unit] = weights_.scales_of(unit);
            }
            const auto add_job = [&](int job) {
                add(sets[job % kSets], job % kPieces, scales[job / kPieces], a_scales);
            };
#pragma unroll
            for (int turn = 0; turn < kJobs * kUnitBatches; turn++) {
                const int job = turn / kUnitBatches;
                const int batch = job / kPieces * kUnitBatches + turn % kUnitBatches;
                const bool ends_job = (turn + 1) % kUnitBatches == 0;
                const bool ends_step = ends_job && job + 1 == kJobs;
                if (kLoadsAhead && ends_step && step + 1 < steps) {
                    load_step();
                }
                multiply(stage, batch, job % kPieces, kPromotes ? sets[job % kSets] : sums_);
                if (turn % kUnitBatches > 0 || (kSets > 1 && job > 0)) {
                    smm_wgmma_wait<1>();
                }
                if (kSets > 1 && job > 0 && turn % kUnitBatches == 0) {
                    add_job(job - 1);
                }
                if (ends_step) {
                    if (step + 1 < steps) {
                        if constexpr (!kLoadsAhead) {
                            load_step();
                        }
                        decode(0);
                    }
                } else if (ends_job ? (job + 1) % kPieces == 0 : job % kPieces == 0) {
                    decode(batch + 1);
                }
                if (ends_step || (ends_job && kSets == 1)) {
                    smm_wgmma_wait<0>();
                    if (ends_step && kAScaleEntries == 0) {
                        consumer_.release_stage(slot);
                    }
                    if constexpr (kPromotes) {
                        add_job(job);
                    }
                }
            }
            if constexpr (kAScaleEntries > 0) {  // The stage holds its scales.
                __syncwarp();
                consumer_.release_stage(slot);
            }
        }
    }

    const smm_hopper_params &params_;
    Consumer &consumer_;
    float *const sums_;
    PackedStep weights_;
    uint32_t fragments_[2][kBatchWgmmas][4] = {};
};
