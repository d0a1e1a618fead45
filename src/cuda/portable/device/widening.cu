// The portable GEMM for 16-bit A and integer B. The build sets SMM_KIND and SMM_TILE_M.
//
// Of each run of 32 along K, a lane takes eight neighbouring elements of both operands. So A needs no pre-pass, and no
// mma spans two groups of 32.
//
// Numerics: B is decoded to its elements less their zero points, exactly. Each 64 of K, or each group if those are
//   shorter, starts from zero and joins the total in ordinary registers, times its scale.
// Assumes (checked by the plan): A and B are K-major, with rows aligned to 16 bytes; K is not 0; B has scales for each
//   row or for all, and their rows and those of any zero points lie under 4 GiB apart.

#include "cuda/device/decode/integer.cuh"
#include "cuda/portable/device/fragments.cuh"
#include "cuda/portable/device/group_scales.cuh"
#include "cuda/portable/device/ring.cuh"

constexpr smm_type kElement = kKind == SMM_PORTABLE_DECODE_INT4 ? SMM_TYPE_I4 : SMM_TYPE_I8;

/// As IntegerDecoder::decode(), but pair i holds elements 2i and 2i + 1.
template <smm_type kTo>
static __device__ __forceinline__ void decode_in_order(uint2 words, uint32_t addend, uint32_t (&pairs)[4]) {
    // The odd element of an i4 stays in the high nibble, and is lifted by a 16th as much.
    constexpr uint32_t kLift = kElement == SMM_TYPE_I4 ? (kTo == SMM_TYPE_F16 ? 0x68007800 : 0x7D007F00)
                                                       : (kTo == SMM_TYPE_F16 ? 0x78007800 : 0x7F007F00);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        // Selector 8 repeats the top bit of the first byte, which the mask has cleared.
        const uint32_t codes =
            kElement == SMM_TYPE_I4
                ? smm_prmt(words.x & 0x0F0F0F0F, words.x & 0xF0F0F0F0, 0x8480 + 0x0101 * i)
                : __byte_perm((i < 2 ? words.x : words.y) ^ 0x80808080, 0, 0x4140 + 0x0202 * (i % 2));
        pairs[i] = kTo == SMM_TYPE_F16 ? smm_fma_f16x2(codes, kLift, addend) : smm_fma_bf16x2(codes, kLift, addend);
    }
}

/// The lane's eight codes of a run, in one of its rows.
static __device__ __forceinline__ uint2 load_codes(uint32_t stage, int run, int lane_row) {
    const uint32_t quarter = smm_lane() % 4;
    const uint32_t row = smm_lane_b_row(lane_row / 2, lane_row % 2);
    if constexpr (kElement == SMM_TYPE_I4) {
        return {smm_shared_at<uint32_t>(stage + smm_b_chunk(row, run) + quarter * 4), 0};
    } else {
        return smm_shared_at<uint2>(stage + smm_b_chunk(row, 2 * run + quarter / 2) + quarter % 2 * 8);
    }
}

/// Multiplies the kRuns from `first`, which hold one group or, in a single run, two.
template <smm_type kTo, int kRuns, typename Scales>
static __device__ __forceinline__ void multiply_runs(uint32_t stage, int first, int rows, const Scales &groups,
                                                     Sums &sums) {
    uint32_t b[kRuns][kLaneRows][4];
    float scales[Scales::kRunGroups][kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; i++) {
        const uint32_t addend = groups.addend(first, i);
#pragma unroll
        for (int run = 0; run < kRuns; run++) {
            decode_in_order<kTo>(load_codes(stage, first + run, i), addend, b[run][i]);
        }
#pragma unroll
        for (int group = 0; group < Scales::kRunGroups; group++) {
            scales[group][i] = groups.scale(first, group, i);
        }
    }
#pragma unroll
    for (int m = 0; m < kFragmentsM; m++) {
        // The branch pays even in whole tiles. Without it, ptxas starts every fragment at once and spills.
        if (m > 0 && m % 2 == 0 && 8 * m >= rows) {
            break;
        }
#pragma unroll
        for (int group = 0; group < Scales::kRunGroups; group++) {
            float partial[kFragmentsN][4] = {};
#pragma unroll
            for (int run = 0; run < kRuns; run++) {
                const uint32_t chunk =
                    smm_a_chunk(smm_warp_a_row() + smm_lane() / 4, 4 * (first + run) + smm_lane() % 4);
                const uint4 eight = smm_shared_at<uint4>(stage + chunk + 8 * m * kABytes);
                // Groups of 16 take turns, while the two lanes that have the other one multiply by zeros.
                const uint4 a = Scales::kRunGroups == 1 || smm_lane() % 4 / 2 == group ? eight : uint4{};
#pragma unroll
                for (int n = 0; n < kFragmentsN; n++) {
                    const uint32_t *upper = b[run][2 * n];
                    const uint32_t *lower = b[run][2 * n + 1];
                    smm_mma<kTo>(partial[n], {upper[0], lower[0], upper[1], lower[1]}, {a.x, a.y});
                    smm_mma<kTo>(partial[n], {upper[2], lower[2], upper[3], lower[3]}, {a.z, a.w});
                }
            }
#pragma unroll
            for (int i = 0; i < 4 * kFragmentsN; i++) {
                sums[m][i / 4][i % 4] = fmaf(partial[i / 4][i % 4], scales[group][i / 2], sums[m][i / 4][i % 4]);
            }
        }
    }
}

template <smm_type kTo, int kGroupK>
static __device__ __forceinline__ void multiply(const smm_portable_params &params, const Work &work, Sums &sums) {
    constexpr int kRuns = kGroupK > kRunK ? kGroupK / kRunK : 1;
    GroupScales<IntegerDecoder<kElement, kTo>, kGroupK> groups(params, work.tile);
    const Loader<false> loader(params, work.tile);
    if (params.prefetches_b) {
        loader.prefetch_b(work);
    }
    smm_grid_dependency_wait();
    // With two groups to a run there are no registers for the next step's.
    constexpr bool kFetchesAhead = kGroupK >= kRunK;
    if constexpr (kFetchesAhead) {
        groups.fetch(work.first_step);
    }
    smm_for_each_turn(loader, work, [&](uint32_t stage, uint32_t step, auto refill) {
        if constexpr (kFetchesAhead) {
            groups.advance();
        }
        groups.fetch(step + kFetchesAhead);
        refill();
        if constexpr (!kFetchesAhead) {
            groups.advance();
        }
        // Unrolled, the runs' loads are hoisted until registers spill.
#pragma unroll 1
        for (int first = 0; first < kStepRuns; first += kRuns) {
            multiply_runs<kTo, kRuns>(stage, first, work.tile.rows, groups, sums);
        }
    });
}

extern "C" __global__ void __launch_bounds__(kThreads, kGeometry.blocks_by_registers)
    SMM_KERNEL_NAME(const __grid_constant__ smm_portable_params params) {
    smm_for_each_tile(params, [&](Work &work, Sums &sums) {
        work.take_share((work.tile.k_size + kStepK - 1) / kStepK, params.splits);
        const int64_t block_k = params.b.layout.scales.block_k;
        smm_with_type<SMM_TYPES_16_BIT>(params.a.layout.type, [&]<smm_type kTo>() {
            if (block_k % (2 * kRunK) == 0 || params.b.k_blocks == 1) {
                multiply<kTo, 2 * kRunK>(params, work, sums);
            } else if (block_k % kRunK == 0) {
                multiply<kTo, kRunK>(params, work, sums);
            } else {
                multiply<kTo, kRunK / 2>(params, work, sums);
            }
        });
    });
}
