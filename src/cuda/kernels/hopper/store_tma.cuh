// The quick way out, for 16-bit D whose epilogue has been done in registers. Each consumer rounds its sums into its own
// part of the staging buffer and leaves TMA to write them while it starts on the next tile.
#pragma once

#include "cuda/kernels/hopper/consumer.cuh"
#include "cuda/kernels/ptx/convert.cuh"
#include "cuda/kernels/ptx/tma.cuh"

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

/// Takes finished tiles from one consumer and has TMA write them.
///
/// TMA works in order, so a whole tile stored at once would hold up the next tile's loads for longer than its stages
/// last. Instead each of that tile's first steps sends one box.
class TileSender {
  public:
    __device__ __forceinline__ TileSender(const smm_hopper_params &params, const Consumer &consumer)
        : params_(params), consumer_(consumer), sends_(smm_uniform(threadIdx.x % 128 / 32) == 0) {}

    /// The boxes of the tile before must all have been sent.
    __device__ __forceinline__ void stage(const Work &work, const Sums &sums) {
        group_ = work.group * params_.d_group_step;
        row_ = work.row;
        column_ = work.column + (kSwapped ? consumer_.index * kPieceColumns : 0);
        end_ = 0;
        smm_tma_store_wait_read();
        sync();
        if (params_.epilogue.d_layout.type == SMM_TYPE_BF16) {
            round_slabs(sums, [](float a, float b) { return smm_cvt_bf16x2(a, b); });
        } else {
            round_slabs(sums, [](float a, float b) { return smm_cvt_f16x2(a, b); });
        }
        smm_fence_proxy_async();
        sync();
#pragma unroll 1
        for (int piece = 0; piece < kPieces && first_row(piece) < work.rows; piece++) {
            const int rows = work.rows - first_row(piece);
            if (rows < kPartRows && work.row + work.rows < params_.schedule.m) {
                smm_copy_piece(params_.epilogue, staging(piece), work.group, work.row + first_row(piece), rows,
                               column_);
            } else if (sends_) {
                end_ = (piece + 1) * kBoxesInPiece;
            }
        }
        __syncwarp();
        next_ = 0;
        end_ = smm_uniform(end_);
    }

    /// Sends the boxes that `steps` calls of send_box() would leave. The last of those steps is left for them to be
    /// read.
    __device__ __forceinline__ void prepare_for(int steps) {
#pragma unroll 1
        while (next_ < end_ && (next_ == 0 || end_ - next_ >= steps)) {
            send_box();
        }
    }

    /// Sends the next box, if there is one.
    __device__ __forceinline__ void send_box() {
        if (kTmaStore && next_ < end_) {
            const uint32_t piece = next_ / kBoxesInPiece;
            const uint32_t box = next_ % kBoxesInPiece;
            if (smm_elect_one()) {
                smm_tma_store_3d(&params_.d, smm_shared_address(staging(piece)) + box * kStoreBoxBytes,
                                 column_ + box * kStoreColumns, row_ + first_row(piece), group_);
                smm_tma_store_commit();
            }
            next_++;
        }
    }

  private:
    static constexpr int kBoxesInPiece = kPieceColumns / kStoreColumns;

    __device__ __forceinline__ int first_row(int piece) const {
        return (kSwapped ? piece : consumer_.part_of(piece)) * kPartRows;
    }

    __device__ __forceinline__ const unsigned char *staging(int piece) const {
        return smm_shared().staging + (consumer_.index * kPieces + piece) * kPieceBytes;
    }

    __device__ __forceinline__ void sync() const {
        smm_bar_sync(2 + consumer_.index, 128);
    }

    template <typename Round>
    __device__ __forceinline__ void round_slabs(const Sums &sums, Round round) const {
#pragma unroll
        for (int slab = 0; slab < kSlabs; slab++) {
            smm_stage_slab(smm_shared_address(staging(slab)), sums[slab], round);
        }
    }

    const smm_hopper_params &params_;
    const Consumer &consumer_;
    const bool sends_;  // Only a consumer's first warp does.
    int group_ = 0;
    int row_ = 0;
    int column_ = 0;
    int next_ = 0;
    int end_ = 0;
};
