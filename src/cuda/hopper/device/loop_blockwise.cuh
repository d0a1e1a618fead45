// The exact route of the folding loop, for scales too far apart to fold: each block is multiplied as it is stored, and
// joins the total by itself, times both operands' scales.
#pragma once

#include "cuda/hopper/device/fold_weights.cuh"

/// The scales of the two rows of A that a thread looks after, for its warpgroup.
class FoldedRows {
  public:
    __device__ __forceinline__ FoldedRows(const smm_hopper_params &params, const Work &work) {
        const smm_scale_words &scales = params.a_scales;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t row = work.row + own_row(i);
            const unsigned char *scale = scales.data + work.group * scales.group_stride + row * scales.row_stride;
            scales_[i] = own_row(i) < work.rows ? __ldcg(reinterpret_cast<const float *>(scale)) : 0;
        }
    }

    __device__ __forceinline__ bool are_folded() const {
        return is_folded(0) && is_folded(1);
    }

    /// Shares what the sums of folded steps are still to be multiplied by.
    __device__ __forceinline__ void share_references(const Consumer &consumer) const {
        constexpr float kUnlift = kBBits == 4 ? 1.0F / (1 << kE2m1Lift) : 1.0F;
        share(consumer, 0, {is_folded(0) ? scales_[0] * kUnlift : 0, is_folded(1) ? scales_[1] * kUnlift : 0});
    }

    /// Shares the scales of the block at `k`.
    __device__ __forceinline__ void share_block(const smm_hopper_params &params, const Consumer &consumer,
                                                const Work &work, int buffer, uint32_t k) const {
        const smm_row_codes &codes = params.a_codes;
        float scales[2] = {scales_[0], scales_[1]};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (!is_folded(i)) {
                const int64_t row = work.row + own_row(i);
                scales[i] =
                    smm_e8m0_value(codes.data[work.group * codes.group_stride + row * codes.row_stride + k / 16]);
            }
        }
        share(consumer, buffer, {scales[0], scales[1]});
    }

    /// The scales of this thread's columns among the eight from 8 * `eight`, once all have been shared.
    static __device__ __forceinline__ float2 read(const Consumer &consumer, int buffer, int eight) {
        return shared(consumer, buffer)[4 * eight + smm_lane() % 4];
    }

  private:
    static __device__ __forceinline__ int own_row(int i) {
        return static_cast<int>(2 * (threadIdx.x % 128)) + i;
    }

    static __device__ __forceinline__ float2 *shared(const Consumer &consumer, int buffer) {
        return reinterpret_cast<float2 *>(smm_shared().a_scales[2 * consumer.index + buffer]);
    }

    static __device__ __forceinline__ void share(const Consumer &consumer, int buffer, float2 scales) {
        if (own_row(0) < kTileM) {
            shared(consumer, buffer)[own_row(0) / 2] = scales;
        }
    }

    __device__ __forceinline__ bool is_folded(int i) const {
        return !isnan(scales_[i]);
    }

    float scales_[2];
};

/// A thread's weights of one block, unshifted. A block of 16 is half of a slice, whose other half is left out.
struct StoredBlock {
    uint32_t fragment[4];
    float row_scales[2];

    __device__ __forceinline__ StoredBlock(const Consumer &consumer, const FoldPlaces &places, uint32_t slice,
                                           uint32_t block, bool is_half) {
        places.load_words(consumer, kBBits == 4 ? slice / 2 : slice, fragment);
#pragma unroll
        for (int row = 0; row < 2; row++) {
            if constexpr (kBBits == 4) {
                const uint32_t codes = slice % 2 == 0 ? fragment[row] : fragment[row + 2];
                const bool is_in_block = !is_half || smm_lane() / 2 % 2 == block % 2;
                smm_e2m1_to_e4m3(is_in_block ? codes : 0, kE2m1Lift, fragment[row], fragment[row + 2]);
            }
            // With A's, the scale of a block of zeros could overflow, and infinity would turn them into NaN.
            const uint32_t lanes = __ballot_sync(kAllLanes, ((fragment[row] | fragment[row + 2]) & 0x7F7F7F7F) != 0);
            const uint32_t code = places.scales(consumer, row)[block / 4 * kScaleUnitBytes + block % 4];
            row_scales[row] = (lanes >> (smm_lane() & ~3) & 0xF) != 0 || code == kNanScale ? smm_e8m0_value(code) : 0;
        }
    }
};

/// Adds a block's product for all the rows that a tile can have. What lies past the last one reaches no stored sum.
static __device__ __forceinline__ void smm_add_block(const Consumer &consumer, const StoredBlock &block, uint32_t slice,
                                                     int buffer, Sums &sums) {
    using Form = WgmmaForm<SMM_TYPE_E4M3, SMM_TYPE_E4M3>;
    constexpr int kPieceColumns = 64;
    constexpr int kCount = kPieceColumns / 2;
    float sets[2][kCount];
#pragma unroll
    for (int started = 0; started <= kWidth / kPieceColumns; started++) {
        if (started < kWidth / kPieceColumns) {
            const uint32_t a = kBStageBytes + started * kPieceColumns * kBoxBytes;
            smm_wgmma_fence();
            Wgmma<kPieceColumns>::from_registers<Form>(sets[started % 2], block.fragment,
                                                       consumer.descriptor(a) + slice * (kWgmmaBytes / 16), false);
            smm_wgmma_commit();
            smm_wgmma_wait<1>();
        } else {
            smm_wgmma_wait<0>();
        }
        if (const int added = started - 1; added >= 0) {
            smm_pin_registers<kCount>(sets[added % 2]);
#pragma unroll
            for (int i = 0; i < kCount; i++) {
                const float2 of_a = FoldedRows::read(consumer, buffer, (added * kCount + i) / 4);
                float &sum = sums[0][added * kCount + i];
                sum = fmaf(block.row_scales[i / 2 % 2] * (i % 2 == 0 ? of_a.x : of_a.y), sets[added % 2][i], sum);
            }
            smm_pin_registers<kCount>(sums[0] + added * kCount);
        }
    }
}

/// Takes a tile's steps from `first` on, whose stage has been waited for.
static __device__ __forceinline__ void smm_main_loop_blockwise(const smm_hopper_params &params, Consumer &consumer,
                                                               const FoldPlaces &places, const Work &work, int first,
                                                               Sums &sums) {
    const FoldedRows rows(params, work);
    const bool has_halves = kBBits == 4 && params.b_scales.k_shift == 0;
#pragma unroll 1
    for (int step = first; step < work.steps; step++) {
        if (step != first) {
            consumer.wait_for_stage(smm_stage_bytes(smm_parts_of(work.rows)));
        }
#pragma unroll 1
        for (uint32_t block = 0; block < kSlices << has_halves; block++) {
            const int buffer = ~block & 1;  // The other warps may still be reading the references, in the first.
            const uint32_t slice = block >> has_halves;
            rows.share_block(params, consumer, work, buffer, work.k + step * kTileK + (block * 32 >> has_halves));
            const StoredBlock stored(consumer, places, slice, block, has_halves);
            consumer.meet();
            smm_add_block(consumer, stored, slice, buffer, sums);
        }
        __syncwarp();
        consumer.release_stage(consumer.next_stage());
    }
}
