// How the scale warp copies f32 scales. A cp.async takes eight entries for a chunk of steps, whatever the strides.
//
// A lone warp runs only a hundred instructions in a short step, and fewer if they branch, so copies are predicated.
#pragma once

#include "cuda/device/ptx/tma.cuh"
#include "cuda/hopper/device/scale_ring.cuh"

/// One tile's.
class FloatScales {
  public:
    __device__ __forceinline__ FloatScales(const smm_hopper_params &params, const Work &work)
        : params_(params), work_(work), b_(start_of(params.b_scales, step_in_chunk())) {
        const int shift = params.b_scales.entry_shift;
        const int columns = min(kTileN, params.epilogue.n - work.column);
        b_entries_ =
            params.b_scales.data == nullptr ? 0 : (columns + (1 << shift) - 1) >> shift << params.b_scales.pair_shift;
        first_b_ = b_offset(lane_ / kChunkSteps);
    }

    __device__ __forceinline__ void prefetch() const {
        const smm_scale_words &a = params_.a_scales;
        const unsigned char *start = start_of(a, step_in_chunk());
        const bool exists = step_in_chunk() < work_.steps;
        smm_prefetch_l2_if(exists && lane_ / kChunkSteps < b_entries_, b_ + first_b_);
        const int stride = a.row_stride == 4 ? 32 : 1;  // The rows in a line.
#pragma unroll 2
        for (int row = lane_ / kChunkSteps * stride; row < a_entries(); row += 8 * stride) {
            smm_prefetch_l2_if(exists, start + ((work_.row + row) >> a.row_shift) * a.row_stride);
        }
    }

    __device__ __forceinline__ void load(StageRing &stages, ScaleRing &ring) const {
        if (kHasScaleRoutes && params_.a_scale_route == SMM_SCALES_BY_STEPS) {
            load_by_steps(stages, ring);
        } else if (kHasScaleRoutes && params_.a_scale_route == SMM_SCALES_BY_CHUNKS) {
            load_by_chunks(stages, ring);
        } else {
            load_by_words(stages, ring);
        }
    }

  private:
    __device__ __forceinline__ int step_in_chunk() const {
        return lane_ % kChunkSteps;
    }

    __device__ __forceinline__ int a_entries() const {
        return kAScaleEntries == 0 || params_.a_scales.data == nullptr ? 0 : work_.rows;
    }

    __device__ __forceinline__ const unsigned char *start_of(const smm_scale_words &source, int step) const {
        const uint32_t word = static_cast<uint32_t>(work_.k) / SMM_HOPPER_SCALE_K + step;
        return source.data + work_.group * source.group_stride + word * source.word_stride;
    }

    __device__ __forceinline__ uint32_t b_offset(int entry) const {
        const smm_scale_words &b = params_.b_scales;
        const int column = (entry >> b.pair_shift << b.entry_shift) + (entry & b.pair_shift);
        return (smm_b_scale_row(params_, work_.column + column) >> b.row_shift) * b.row_stride;
    }

    /// Copies B's scales for the chunk that starts at `step`.
    __device__ __forceinline__ void copy_b(int step, const ScaleRing &ring) const {
        const int first = step + step_in_chunk() < work_.steps ? lane_ / kChunkSteps : kTileN;
        const uint32_t target = smm_shared_address(smm_shared().b_scales[ring.slot(step_in_chunk())]) + 4 * first;
        const unsigned char *source = b_ + step * params_.b_scales.word_stride;
        smm_cp_async_word_if(first < b_entries_, target, source + first_b_);
#pragma unroll 2
        for (int i = 8; kMostBScales > 8 && i < b_entries_; i += 8) {
            smm_cp_async_word_if(first + i < b_entries_, target + 4 * i, source + b_offset(first + i));
        }
    }

    /// Waits for each step's stage and calls `load_a(step, barrier)`, which makes this warp's arrival.
    template <typename LoadA>
    __device__ __forceinline__ void for_steps(StageRing &stages, ScaleRing &ring, LoadA load_a) const {
#pragma unroll 1
        for (int step = 0; step < work_.steps; step++, stages.advance(), ring.advance(1)) {
            stages.wait_empty();
            if (step % kChunkSteps == 0) {
                copy_b(step, ring);
            }
            if (step % kChunkSteps < kTeams) {
                smm_cp_async_hold_mbarrier(stages.full());
                __syncwarp();
            }
            load_a(step, stages.full());
        }
    }

    __device__ __forceinline__ void load_by_steps(StageRing &stages, ScaleRing &ring) const {
        const smm_scale_words &a = params_.a_scales;
        const unsigned char *next = start_of(a, 0) + 4U * work_.row;
        const unsigned char *last_end = next + (work_.steps - 1) * a.word_stride + 4 * work_.rows;
        const int bulk_steps = work_.steps - (last_end > params_.a_scales_end);
        for_steps(stages, ring, [&](int step, uint32_t full) {
            const uint32_t target = smm_shared_address(smm_shared().a_scales[ring.slot()]);
            if (step == bulk_steps) {  // Whole vectors would reach past the last scale.
#pragma unroll 1
                for (int row = lane_; row < work_.rows; row += 32) {
                    smm_cp_async_word(target + ring.shift() + 4 * row, next + 4 * row, 4);
                }
                smm_cp_async_hold_mbarrier(full);
                smm_arrive_for_warp(full);
            } else if (smm_elect_one()) {
                const uint32_t bytes = (ring.shift() + 4 * work_.rows + 15) / 16 * 16;
                smm_bulk_load(target, next - ring.shift(), bytes, full);
                smm_arrive_for_idle_lanes(full);
                smm_mbarrier_arrive_expect_tx(full, bytes);
            }
            __syncwarp();
            next += a.word_stride;
        });
    }

    __device__ __forceinline__ void load_by_chunks(StageRing &stages, ScaleRing &ring) const {
        const int first_byte = work_.k / (SMM_HOPPER_SCALE_K / 4);
        const uint32_t bytes = 4 * kChunkSteps * min(kTileM, params_.schedule.m);
        const int group = params_.a_scales.group_stride != 0 ? work_.group : 0;
        for_steps(stages, ring, [&](int step, uint32_t full) {
            const bool starts_chunk = step == 0 || ring.shift() == 0;
            if (smm_elect_one()) {
                if (starts_chunk) {
                    smm_tma_load_3d(smm_shared_address(ring.of_a()) - ring.shift(), &params_.a_scale_map, full,
                                    first_byte + 4 * step - ring.shift(), work_.row, group, kEvictNormal);
                }
                smm_arrive_for_idle_lanes(full);
                smm_mbarrier_arrive_expect_tx(full, starts_chunk ? bytes : 0);
            }
            __syncwarp();
        });
    }

    /// A burst of copies holds up the wgmmas, so those of a tall tile are spread over the steps of the chunk before.
    __device__ __forceinline__ void load_by_words(StageRing &stages, ScaleRing &ring) const {
        constexpr int kTurns = kAScaleEntries >= 128 ? kChunkSteps : 1;
        const smm_scale_words &a = params_.a_scales;
        const auto start = smm_kept(reinterpret_cast<uint64_t>(start_of(a, step_in_chunk())));
        const auto copy_a = [&](int step, int ahead, int turn) {
            const int first = step + ahead + step_in_chunk() < work_.steps ? 8 * turn + lane_ / kChunkSteps : kTileM;
            const uint32_t target = smm_shared_address(smm_shared().a_scales[ring.slot(ahead + step_in_chunk())]);
            const uint64_t source = start + static_cast<uint32_t>(step + ahead) * uint64_t{a.word_stride};
#pragma unroll
            for (int i = 0; i < kAScaleEntries; i += 8 * kTurns) {
                const uint32_t row = smm_first_row_of_a(params_, work_) + first + i;
                smm_cp_async_word_if(
                    first + i < a_entries(), target + 4 * (first + i),
                    reinterpret_cast<const void *>(source + (row >> a.row_shift) * uint64_t{a.row_stride}));
            }
        };
#pragma unroll 1
        for (int turn = 0; turn < kTurns; turn++) {
            copy_a(0, 0, turn);
        }
        for_steps(stages, ring, [&](int step, uint32_t full) {
            const int turn = step % kChunkSteps;
            smm_arrive_for_warp(full);
            if (a_entries() > 0 && turn < kTurns) {
                copy_a(step, kChunkSteps - turn, turn);
            }
        });
    }

    const smm_hopper_params &params_;
    const Work &work_;
    const int lane_ = smm_kept<uint32_t>(smm_lane()) % 32;
    const unsigned char *const b_;
    int b_entries_;
    uint32_t first_b_;
};
