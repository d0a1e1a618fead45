// The warpgroup that fetches each row of A from its token, in place of a launch that copies the tokens. TMA would need
// a load for each row. Eight lanes take a row's 128 bytes, so a pass takes 16 rows.
#pragma once

#include "cuda/device/ptx/grid.cuh"
#include "cuda/hopper/device/shared_memory.cuh"

constexpr int kGatherThreads = 128;
constexpr int kGatherLanes = kBoxBytes / 16;
constexpr int kPassRows = kGatherThreads / kGatherLanes;
constexpr int kGatherPasses = (kTileM + kPassRows - 1) / kPassRows;

/// Follows the operand warp from stage to stage.
class GatherStages {
  public:
    StageRing next;

    /// Waits until the next stage is free, and returns where it starts.
    __device__ __forceinline__ uint32_t take(uint32_t bytes) {
        if constexpr (!kStagesVary) {
            next.wait_empty();
            return next.slot * bytes;
        }
        smm_mbarrier_wait(smm_shared_address(smm_shared().stage_free) + next.slot * sizeof(uint64_t), next.lap);
        const uint32_t start = smm_next_stage_start(end_, bytes);
        end_ = start + bytes;
        return start;
    }

  private:
    uint32_t end_ = 0;
};

/// Rows past the tile's last keep whatever the stage held, which reaches no stored sum.
static __device__ __forceinline__ void smm_gather_tile(const smm_gathered_rows &source, const Work &work,
                                                       GatherStages &stages) {
    const uint32_t thread = smm_kept(threadIdx.x % kGatherThreads);
    const int first_row = thread / kGatherLanes;
    const int parts = smm_parts_of(work.rows);
    uint32_t tokens[kGatherPasses];
#pragma unroll
    for (int pass = 0; pass < kGatherPasses; pass++) {
        tokens[pass] = __ldcg(source.row_tokens + work.row + min(first_row + pass * kPassRows, work.rows - 1));
    }
    const uint32_t place = smm_shared_address(smm_shared().stages) + kBStageBytes + first_row * kBoxBytes +
                           (thread ^ first_row) % kGatherLanes * 16;
    const int first_byte = work.k * kABytesPerK + thread % kGatherLanes * 16;
    auto first = reinterpret_cast<uint64_t>(source.tokens + first_byte);
    int bytes_left = source.row_bytes - first_byte;
#pragma unroll 1
    for (int step = 0; step < work.steps; step++) {
        uint32_t target = place + stages.take(smm_stage_bytes(parts));
#pragma unroll
        for (int box = 0; box < kABoxes;
             box++, first += kBoxBytes, bytes_left -= kBoxBytes, target += smm_a_box_pitch(parts)) {
            asm volatile("" : "+l"(first));  // An address then takes one instruction.
#pragma unroll
            for (int pass = 0; pass < kGatherPasses; pass++) {
                if (pass * kPassRows % kPartRows == 0 && pass > 0 && pass * kPassRows >= work.rows) {
                    break;
                }
                smm_cp_async_vector(target + pass * kPassRows * kBoxBytes,
                                    first + uint64_t{tokens[pass]} * source.stride_bytes, bytes_left <= 0);
            }
        }
        smm_cp_async_arrive(stages.next.full());
        stages.next.advance();
    }
}

static __device__ __forceinline__ void smm_gather_rows(const smm_hopper_params &params) {
    GatherStages stages;
    for (WorkRing works;;) {
        const Work work = smm_read_work(works);
        works.release();
        if (work.rows == 0) {
            break;
        }
        smm_grid_dependency_wait();
        smm_gather_tile(params.gathered, work, stages);
    }
    smm_cp_async_wait_all();
}
