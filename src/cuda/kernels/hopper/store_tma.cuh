// The quick way out, for 16-bit D whose epilogue has been done in registers. Each consumer rounds its sums into its own
// part of the staging buffer and leaves TMA to write them while it starts on the next tile.
#pragma once

#include "cuda/kernels/hopper/consumer.cuh"
#include "cuda/kernels/ptx/convert.cuh"
#include "cuda/kernels/ptx/tma.cuh"

// A slab is staged as pieces of kPartRows x kPieceColumns, each as boxes that lie one after another.
constexpr int kPieces = kSwapped ? kParts : 1;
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
static __device__ __forceinline__ void smm_stage_slab(uint32_t staging, const float (&sums)[kWidth / 2], Round round) {
    const uint32_t lane = smm_lane();
    const uint32_t warp = threadIdx.x % 128 / 32;
#pragma unroll
    for (int j = 0; j < kWidth / 16; j++) {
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

/// Writes a piece that a group's end cuts short, where TMA would write rows of another group, or of none.
static __device__ __forceinline__ void smm_copy_piece(const smm_epilogue &epilogue, const unsigned char *piece,
                                                      int group, int row, int rows, int column) {
    constexpr uint32_t kEights = kPieceColumns / 8;
    const smm_matrix &d = epilogue.d_layout;
    uint16_t *corner = static_cast<uint16_t *>(epilogue.d) + group * d.group_stride + row * d.row_stride + column;
#pragma unroll 1
    for (uint32_t i = threadIdx.x % 128; i < rows * kEights; i += 128) {
        if (column + static_cast<int>(i % kEights) * 8 < epilogue.n) {
            *reinterpret_cast<uint4 *>(corner + i / kEights * d.row_stride + i % kEights * 8) =
                *reinterpret_cast<const uint4 *>(piece + smm_piece_offset(i / kEights, i % kEights));
        }
    }
}

static __device__ __forceinline__ const unsigned char *smm_slab_staging(const Consumer &consumer, int slab) {
    return smm_shared().staging + consumer.part_of(slab) * kPieces * kPieceBytes;
}

static __device__ __forceinline__ void smm_sync_consumer(const Consumer &consumer) {
    smm_bar_sync(2 + consumer.index, 128);
}

/// Call it for each slab of a tile, in order.
static __device__ __forceinline__ void smm_round_slab(smm_type type, const Consumer &consumer, int slab,
                                                      const float (&sums)[kWidth / 2]) {
    if (slab == 0) {
        smm_tma_store_wait_read();
        smm_sync_consumer(consumer);
    }
    const uint32_t staging = smm_shared_address(smm_slab_staging(consumer, slab));
    if (type == SMM_TYPE_BF16) {
        smm_stage_slab(staging, sums, [](float a, float b) { return smm_cvt_bf16x2(a, b); });
    } else {
        smm_stage_slab(staging, sums, [](float a, float b) { return smm_cvt_f16x2(a, b); });
    }
}

/// Starts writing the rounded slabs from `first_slab` to `last_slab`.
static __device__ __forceinline__ void smm_send_slabs(const smm_hopper_params &params, const Consumer &consumer,
                                                      const Work &work, int first_slab, int last_slab) {
    smm_fence_proxy_async();
    smm_sync_consumer(consumer);
    const int column = work.column + (kSwapped ? consumer.index * kPieceColumns : 0);
#pragma unroll 1
    for (int piece = first_slab; piece < last_slab + kPieces; piece++) {
        const unsigned char *staging =
            kSwapped ? smm_slab_staging(consumer, 0) + piece * kPieceBytes : smm_slab_staging(consumer, piece);
        const int first = (kSwapped ? piece : consumer.part_of(piece)) * kPartRows;
        if (first + kPartRows > work.rows && work.row + work.rows < params.schedule.m) {
            smm_copy_piece(params.epilogue, staging, work.group, work.row + first, max(work.rows - first, 0), column);
        } else if (first < work.rows && threadIdx.x % 128 == 0) {
#pragma unroll
            for (int box = 0; box < kPieceColumns / kStoreColumns; box++) {
                smm_tma_store_3d(&params.d, smm_shared_address(staging) + box * kStoreBoxBytes,
                                 column + box * kStoreColumns, work.row + first, work.group * params.d_group_step);
            }
            smm_tma_store_commit();
        }
    }
    __syncwarp();
}
