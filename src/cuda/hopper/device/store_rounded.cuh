// The quick way out, for 16-bit D whose epilogue has been done in registers. Each warp rounds its sums into its own
// part of the staging buffer. Where another tile follows, the store warp has TMA write them meanwhile.
#pragma once

#include "cuda/device/ptx/convert.cuh"
#include "cuda/device/ptx/tma.cuh"
#include "cuda/hopper/device/consumer.cuh"

// A consumer stages pieces of kPartRows x kPieceColumns, each as boxes that lie one after another.
constexpr int kPieces = kSwapped ? kParts : kSlabs;
constexpr int kPieceColumns = kSwapped ? 64 : kTileN;
constexpr int kPieceBytes = kPartRows * kPieceColumns * 2;
constexpr int kStoreColumns = smm_hopper_store_columns(kPieceColumns);
constexpr int kStoreBoxBytes = kPartRows * kStoreColumns * 2;

/// Where a piece keeps the eight columns from 8 * `eight`.
static __device__ __forceinline__ uint32_t smm_piece_offset(uint32_t row, uint32_t eight) {
    if constexpr (kStoreColumns == 64) {
        return eight / 8 * kStoreBoxBytes + row * kBoxBytes + ((eight ^ row) % 8) * 16;
    } else {
        return row * kStoreColumns * 2 + eight * 16;
    }
}

template <typename Round>
static __device__ __forceinline__ void smm_stage_slab(uint32_t staging, const float (&sums)[kWidth / 2], int rows,
                                                      Round round) {
    const uint32_t lane = smm_lane();
    const uint32_t warp = threadIdx.x % 128 / 32;
#pragma unroll
    for (int j = 0; j < kWidth / 16; j++) {
        if (kSwapped && j % 2 == 0 && 16 * j >= rows) {
            break;
        }
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pairs[i] = round(sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]);
        }
        // Swapped, the pieces are one column of boxes, so rows simply count on from one into the next.
        const uint32_t offset =
            kSwapped ? smm_piece_offset(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2) + 16 * j * kBoxBytes
                     : smm_piece_offset(16 * warp + lane % 16, 2 * j + lane / 16);
        smm_stmatrix_x4<kSwapped>(staging + offset, pairs);
    }
}

static __device__ __forceinline__ const unsigned char *smm_staged_piece(int consumer, int piece) {
    return smm_shared().staging + (consumer * kPieces + piece) * kPieceBytes;
}

static __device__ __forceinline__ int smm_piece_row(int consumer, int piece) {
    return (kSwapped ? piece : piece * kTeamSize + consumer) * kPartRows;
}

/// Writes the rows of this warp's staged sums that are not TMA's to write.
static __device__ __forceinline__ void smm_copy_strip(const smm_epilogue &epilogue, const Consumer &consumer,
                                                      const Work &work) {
    constexpr int kRowLanes = kSwapped ? 2 : 8;
    constexpr int kRowsAtOnce = 32 / kRowLanes;
    const smm_matrix &d = epilogue.d_layout;
    const uint32_t thread = smm_kept(threadIdx.x % 128);
    const uint32_t lane = thread % 32;
    const int piece_row = lane / kRowLanes + (kSwapped ? 0 : thread / 32 * 16);
    const int first_eight = lane % kRowLanes + (kSwapped ? thread / 32 * 2 : 0);
    const int first_column = work.column + (kSwapped ? consumer.index * kPieceColumns : 0) + 8 * first_eight;
    const int first_row = smm_piece_row(consumer.index, 0) + piece_row;
    uint16_t *corner = static_cast<uint16_t *>(epilogue.d) + work.group * d.group_stride +
                       (work.row + first_row) * d.row_stride + first_column;
#pragma unroll
    for (int slab = 0; slab < kSlabs; slab++) {
#pragma unroll
        for (int i = 0; i < (kSwapped ? kTileM : 16); i += kRowsAtOnce) {
            const int row = smm_piece_row(0, slab) + i;
            if (kSwapped && i % 32 == 0 && i >= work.rows) {
                break;
            }
            const bool is_own = first_row + row >= work.tma_rows && first_row + row < work.rows;
#pragma unroll
            for (int column = 0; column < kPieceColumns; column += 64) {
                const bool in_tile = column + 64 <= kPieceColumns || column + 8 * first_eight < kPieceColumns;
                const uint4 words = *reinterpret_cast<const uint4 *>(
                    smm_staged_piece(consumer.index, slab) + smm_piece_offset(piece_row + i, first_eight + column / 8));
                smm_store_global_if(is_own && in_tile && first_column + column < epilogue.n,
                                    corner + row * d.row_stride + column, words);
            }
        }
    }
}

/// Stages this warp's sums, and if `hands_over` tells the store warp. `lap` counts this block's tiles.
static __device__ __forceinline__ void smm_stage_rounded(const smm_hopper_params &params, const Consumer &consumer,
                                                         int rows, bool hands_over, uint32_t lap, const Sums &sums) {
    const Ring<&Shared::staged> staged = {static_cast<uint32_t>(consumer.index), lap % 2};
    const auto round_slabs = [&](auto round) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; slab++) {
            smm_stage_slab(smm_shared_address(smm_staged_piece(consumer.index, slab)), sums[slab], rows, round);
        }
    };
    if (hands_over) {
        staged.wait_empty();
    }
    if (params.epilogue.d_layout.type == SMM_TYPE_BF16) {
        round_slabs([](float a, float b) { return smm_cvt_bf16x2(a, b); });
    } else {
        round_slabs([](float a, float b) { return smm_cvt_f16x2(a, b); });
    }
    __syncwarp();
    if (hands_over && smm_lane() == 0) {
        smm_mbarrier_arrive(staged.full());
    }
}

/// The store warp, of which one thread calls it. TMA works in order, so a whole tile stored at once would hold up the
/// next tile's loads for longer than its stages last. Hence one piece at a time.
static __device__ __forceinline__ void smm_send_tiles(const smm_hopper_params &params) {
    Ring<&Shared::staged> staged;
    for (WorkRing works;;) {
        const Work work = smm_take_work(works);
        if (work.rows == 0) {
            break;
        }
#pragma unroll 1
        for (int consumer = 0; params.tma_store && consumer < kTeamSize; consumer++, staged.advance()) {
            staged.wait_full();
            smm_fence_proxy_async();
#pragma unroll 1
            for (int piece = 0; piece < kPieces && smm_piece_row(consumer, piece) < work.tma_rows; piece++) {
#pragma unroll
                for (int box = 0; box < kPieceColumns / kStoreColumns; box++) {
                    smm_tma_store_3d(&params.d,
                                     smm_shared_address(smm_staged_piece(consumer, piece)) + box * kStoreBoxBytes,
                                     work.column + (kSwapped ? consumer * kPieceColumns : box * kStoreColumns),
                                     work.row + smm_piece_row(consumer, piece), work.group * params.d_group_step);
                }
                smm_tma_store_commit();
                smm_tma_store_wait_read();
            }
            smm_mbarrier_arrive(staged.empty());
        }
    }
}
