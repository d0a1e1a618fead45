// The quick way out, for 16-bit D whose epilogue has been done in registers. Each warp rounds its sums into its own
// part of the staging buffer. Where another tile follows, the store warp has TMA write them meanwhile.
#pragma once

#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/ptx/tma.cuh"
#include "cuda/hopper/device/epilogue_in_registers.cuh"

/// A consumer stages kPieces of kPartRows x kColumns, each as boxes that lie one after another. A gate halves the
/// width.
template <bool kGated>
struct Staging {
    static constexpr int kPieces = kSwapped ? kParts : kSlabs;
    static constexpr int kColumns = (kSwapped ? 64 : kTileN) >> kGated;
    static constexpr int kBoxColumns = smm_hopper_store_columns(kColumns);
    static constexpr int kRowBytes = 2 * kBoxColumns;

    static __device__ __forceinline__ const unsigned char *piece(int consumer, int index) {
        return smm_shared().staging + (consumer * kPieces + index) * kPartRows * kColumns * 2;
    }

    /// The place in its tile of a piece's first row, and of its first column in D.
    static __device__ __forceinline__ int first_row(int consumer, int index) {
        return (kSwapped ? index : index * kTeamSize + consumer) * kPartRows;
    }
    static __device__ __forceinline__ int first_column(int consumer, const Work &work) {
        return (work.column >> kGated) + (kSwapped ? consumer * kColumns : 0);
    }

    /// Where a piece keeps the eight columns from 8 * `eight`. Swapped, the pieces are one column of boxes, so rows
    /// simply count on from one into the next.
    static __device__ __forceinline__ uint32_t offset(uint32_t row, uint32_t eight) {
        if constexpr (kBoxColumns == 64) {
            return (eight / 8 * kPartRows + row) * kRowBytes + ((eight ^ row) % 8) * 16;
        } else {
            return row * kRowBytes + (kBoxColumns == 32 ? (eight ^ row / 2) % 4 : eight) * 16;
        }
    }
};

template <smm_type kType>
static __device__ __forceinline__ void smm_stage_slab(bool writes, uint32_t piece, const float (&sums)[kWidth / 2],
                                                      int rows) {
    using Layout = Staging<false>;
    const uint32_t lane = smm_lane();
    const uint32_t warp = threadIdx.x % 128 / 32;
#pragma unroll
    for (int j = 0; j < (kWidth + 8) / 16; j++) {  // A tile of eight rows stores them twice.
        if (kSwapped && j % 2 == 0 && 16 * j >= rows) {
            break;
        }
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pairs[i] = smm_encode_word<kType>(&sums[(8 * j + 2 * i) % (kWidth / 2)]);
        }
        const uint32_t offset =
            kSwapped ? Layout::offset((kWidth > 8 ? lane / 16 * 8 : 0) + lane % 8, 2 * warp + lane / 8 % 2) +
                           16 * j * Layout::kRowBytes
                     : Layout::offset(16 * warp + lane % 16, 2 * j + lane / 16);
        smm_stmatrix_x4_if<kSwapped>(writes, piece + offset, pairs);
    }
}

/// No thread has neighbouring results of a gate, so they are staged one at a time.
template <smm_type kType>
static __device__ __forceinline__ void smm_stage_gated(bool writes, const Consumer &consumer, int rows, Sums &sums) {
    using Layout = Staging<true>;
    const uint32_t lane = smm_kept(smm_lane());
    smm_for_quads(rows, sums, [&](int slab, int eight, float *quad) {
        const uint32_t pair = smm_encode_word<kType>(quad);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t offset = kSwapped ? Layout::offset(lane % 4 * 2 + i, consumer.warp) +
                                                   8 * eight * Layout::kRowBytes + 2 * smm_gated_column(lane)
                                             : Layout::offset(16 * consumer.warp + lane / 4, eight / 2) +
                                                   8 * i * Layout::kRowBytes + 2 * (eight % 2 * 4 + lane % 4);
            smm_store_shared_half_if(writes, smm_shared_address(Layout::piece(consumer.index, slab)) + offset,
                                     pair >> 16 * i);
        }
    });
}

/// Stages this warp's sums, and if `hands_over` tells the store warp. `lap` counts this block's tiles. A rehearsal
/// writes nothing, since another block's share of the sums may be arriving.
template <bool kGated>
static __device__ __forceinline__ void smm_stage_rounded(const smm_hopper_params &params, const Consumer &consumer,
                                                         int rows, bool hands_over, int lap, Sums &sums) {
    const Ring<&Shared::staged> staged = {static_cast<uint32_t>(consumer.index), static_cast<uint32_t>(lap) % 2};
    if (hands_over) {
        staged.wait_empty();
    }
    smm_with_type<SMM_TYPES_16_BIT>(params.epilogue.d_layout.type, [&]<smm_type kType>() {
        if constexpr (kGated) {
            smm_stage_gated<kType>(lap >= 0, consumer, rows, sums);
        } else {
#pragma unroll
            for (int slab = 0; slab < kSlabs; slab++) {
                smm_stage_slab<kType>(lap >= 0, smm_shared_address(Staging<false>::piece(consumer.index, slab)),
                                      sums[slab], rows);
            }
        }
    });
    __syncwarp();
    if (hands_over && smm_lane() == 0) {
        smm_mbarrier_arrive(staged.full());
    }
}

/// Writes the rows of this warp's staged sums that are not TMA's to write, a Unit to a lane: 16 bytes where D's rows
/// are made of those, and otherwise one element.
template <bool kGated, typename Unit>
static __device__ __forceinline__ void smm_copy_strip(const smm_epilogue &epilogue, const Consumer &consumer,
                                                      const Work &work) {
    using Layout = Staging<kGated>;
    constexpr int kUnitColumns = sizeof(Unit) / 2;
    constexpr int kStripColumns = kSwapped ? Layout::kColumns / 4 : Layout::kColumns;
    constexpr int kRowLanes = kSwapped ? kStripColumns / kUnitColumns : kUnitColumns == 8 ? 8 : 32;
    constexpr int kRowsAtOnce = 32 / kRowLanes;
    constexpr int kBatchRows = kSwapped ? smm_least(kTileM, kTileM == 192 ? 32 : 64) : 16;
    constexpr int kUnroll = kUnitColumns == 8 ? kBatchRows : kSwapped ? 8 : 4;
    const smm_matrix &d = epilogue.d_layout;
    const uint32_t thread = smm_kept(threadIdx.x % 128);
    const uint32_t lane = thread % 32;
    const int piece_row = lane / kRowLanes + (kSwapped ? 0 : thread / 32 * 16);
    const int piece_column = lane % kRowLanes * kUnitColumns + (kSwapped ? thread / 32 * kStripColumns : 0);
    const int first_column = Layout::first_column(consumer.index, work) + piece_column;
    const int first_row = Layout::first_row(consumer.index, 0) + piece_row;
    uint16_t *corner = static_cast<uint16_t *>(epilogue.d) + work.group * d.group_stride +
                       (work.row + first_row) * d.row_stride + first_column;
    const int columns = min((epilogue.n >> kGated) - first_column, Layout::kColumns - piece_column);
    const auto copy_rows = [&](int slab, int first) {
#pragma unroll kUnroll
        for (int i = 0; i < kBatchRows; i += kRowsAtOnce) {
            const int row = first_row + Layout::first_row(0, slab) + first + i;
            const int below = smm_rows_before(work, row) - first_row;
#pragma unroll
            for (int column = 0; column < kStripColumns; column += kRowLanes * kUnitColumns) {
                const uint32_t offset = first * Layout::kRowBytes +
                                        Layout::offset(piece_row + i, (piece_column + column) / 8) +
                                        piece_column % 8 * 2;
                smm_store_global_if(smm_is_own_row(work, row) && column < columns,
                                    corner + below * d.row_stride + column,
                                    *reinterpret_cast<const Unit *>(Layout::piece(consumer.index, slab) + offset));
            }
        }
    };
    if constexpr (kSwapped && kTileM > kBatchRows) {
#pragma unroll 1
        for (int first = max(work.first_own_row, 0) / kBatchRows * kBatchRows; first < work.rows; first += kBatchRows) {
            copy_rows(0, first);
        }
    } else {
#pragma unroll
        for (int slab = 0; slab < kSlabs; slab++) {
            if (kSlabs == 1 || Layout::first_row(consumer.index, slab) + kPartRows > work.first_own_row) {
                copy_rows(slab, 0);
            }
        }
    }
}

/// One thread of the store warp calls it for each tile. TMA works in order, so a whole tile stored at once would hold
/// up the next tile's loads for longer than its stages last. Hence one piece at a time.
template <bool kGated>
static __device__ __forceinline__ void smm_send_tile(const smm_hopper_params &params, const Work &work, uint32_t lap) {
    using Layout = Staging<kGated>;
#pragma unroll 1
    for (uint32_t consumer = 0; consumer < kTeamSize; consumer++) {
        const Ring<&Shared::staged> staged = {consumer, lap % 2};
        staged.wait_full();
        smm_fence_proxy_async();
#pragma unroll 1
        for (int piece = 0; piece < Layout::kPieces && Layout::first_row(consumer, piece) < work.first_own_row;
             piece++) {
#pragma unroll
            for (int column = 0; column < Layout::kColumns; column += Layout::kBoxColumns) {
                smm_tma_store_3d(&params.d, smm_shared_address(Layout::piece(consumer, piece)) + column * kPartRows * 2,
                                 Layout::first_column(consumer, work) + column,
                                 work.row + Layout::first_row(consumer, piece), work.group * params.d_group_step);
            }
            smm_tma_store_commit();
            smm_tma_store_wait_read();
        }
        smm_mbarrier_arrive(staged.empty());
    }
}

/// The store warp. One thread is quicker by itself, so the others stay only if there are inputs to fetch, or if each
/// must arrive for what it has read: all lanes may have read the first work, to prefetch it.
static __device__ __forceinline__ void smm_serve_epilogues(const smm_hopper_params &params) {
    WorkRing works;
    const bool loads_inputs = kHasScales && params.has_inputs;
    if (kArrivingLanes == 1 && !loads_inputs && !smm_is_gated(params.epilogue.activation)) {
        if (smm_elect_one()) {
            uint32_t lap = 0;
            for (Work work = smm_take_work(works); work.rows != 0; work = smm_take_work(works)) {
                if (params.tma_store) {
                    smm_send_tile<false>(params, work, lap++);
                }
            }
        }
        return;
    }
    InputRing inputs;
    for (uint32_t lap = 0;; lap++) {
        const Work work = smm_read_work(works);
        works.release();
        if (work.rows == 0) {
            break;
        }
        if (loads_inputs) {
            smm_grid_dependency_wait();
            smm_load_inputs(params, work, inputs);
        }
        if (params.tma_store && smm_elect_one()) {
            smm_with_constant<0, 1>(smm_is_gated(params.epilogue.activation),
                                    [&](auto gated) { smm_send_tile<decltype(gated)::value>(params, work, lap); });
        }
        __syncwarp();
    }
}
