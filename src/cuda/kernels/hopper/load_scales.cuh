// The two warps that copy scales into chunks, a word at a time. Unlike TMA, that takes any strides and any first row.
#pragma once

#include "cuda/kernels/hopper/shared_memory.cuh"
#include "cuda/kernels/ptx/grid.cuh"

/// One thread's share of an operand's scales in one tile. For each 64 entries it copies up to four words: those of one
/// entry, or if the source is `k_fastest` one word each of four entries, 16 apart. Either way a warp reads whole
/// sectors.
///
/// All that depends on the row is worked out once for a tile, since a lone warp runs few instructions in a step's time.
template <int kEntries, int kPitch>
class ScaleShare {
  public:
    /// `row_of` gives an entry's stored row.
    template <typename RowOf>
    __device__ __forceinline__ ScaleShare(const smm_scale_words &source, int group, int entries, RowOf row_of)
        : source_(source), k_fastest_(!kByteScales && source.k_fastest) {
        const int thread = threadIdx.x % kScaleThreads;
        const int entry = k_fastest_ ? thread / kChunkWords : thread;
        word_ = k_fastest_ ? thread % kChunkWords : 0;
        place_ = (word_ * kPitch + entry) * 4;
        entries_left_ = source.data == nullptr ? 0 : entries - entry;
        const unsigned char *start = source.data + group * source.group_stride + word_ * source.word_stride;
#pragma unroll
        for (int i = 0; i < kPointers; i++) {
            const uint32_t row = row_of(entry + i * kScaleThreads);
            rows_[i] = kByteScales && source.tiled
                           ? start + row / 128 * source.row_stride + (row % 32 * 16 + row / 32 % 4 * 4)
                           : start + (row >> source.row_shift) * source.row_stride;
        }
    }

    /// Calls `visit(place in the chunk, address, word)` for this thread's part of `words` words from `first_word`.
    template <typename Visit>
    __device__ __forceinline__ void for_words(uint32_t first_word, int words, Visit visit) const {
        int64_t offset = first_word * source_.word_stride;
        const int64_t next_offset = k_fastest_ ? 16 * source_.row_stride : source_.word_stride;
#pragma unroll(kRounds > 1 && !kByteScales ? 1 : kChunkWords)  // Unrolled, it would need more registers than there are.
        for (int turn = 0; turn < kChunkWords; turn++, offset += next_offset) {
            const int word = k_fastest_ ? word_ : turn;
            const int left = word < words ? entries_left_ - (k_fastest_ ? 16 * turn : 0) : 0;
#pragma unroll
            for (int i = 0; i < kRounds; i++) {
                if (i * kScaleThreads < left) {
                    visit(place_ + (k_fastest_ ? 16 : kPitch) * 4 * turn + i * kScaleThreads * 4, row(i) + offset,
                          word);
                }
            }
        }
    }

  private:
    static constexpr int kRounds = (kEntries + kScaleThreads - 1) / kScaleThreads;
    // Tall tiles lack the registers for a pointer to each entry, so entries from 128 on use those of 128 before.
    static constexpr int kPointers = smm_least(kRounds, 2);

    __device__ __forceinline__ const unsigned char *row(int round) const {
        return rows_[round % 2] + (round < 2 ? 0 : (128 >> source_.row_shift) * source_.row_stride);
    }

    const smm_scale_words &source_;
    const bool k_fastest_;
    int word_;
    uint32_t place_;
    int entries_left_;
    const unsigned char *rows_[smm_most(kPointers, 1)];
};

static_assert(kBScaleEntries <= 128, "ScaleShare::row() knows only A's layout");

/// A thread's share of both operands' scales in one tile.
class TileScales {
  public:
    __device__ __forceinline__ TileScales(const smm_hopper_params &params, const Work &work)
        : params_(params),
          work_(work),
          a_(params.a_scales, work.group, work.rows, [&](int entry) { return work.row + entry; }),
          b_(params.b_scales, work.group,
             (min(kTileN, params.epilogue.n - work.column) + kColumnsPerBScale - 1) / kColumnsPerBScale,
             [&](int entry) {
                 const int column = smm_true_column(params.epilogue.half_n, work.column + entry * kColumnsPerBScale);
                 return smm_stored_row(params.b_scales.row_order, column);
             }) {}

    /// Calls `visit(place in the chunk, address, bytes)` for the chunk that starts at `step`.
    template <typename Visit>
    __device__ __forceinline__ void for_chunk(int step, Visit visit) const {
        const uint32_t k = work_.k + step * kTileK;
        const uint32_t first = kByteScales ? k >> (6 + params_.b_scales.k_shift) : k / SMM_HOPPER_SCALE_K;
        const int words = kByteScales ? kChunkWords >> params_.b_scales.k_shift : work_.steps - step;
        const int bytes_left = params_.b_scales.row_bytes - 4 * static_cast<int>(first);
        a_.for_words(first, words, [&](uint32_t place, const void *address, int) {
            visit(offsetof(ScaleChunk, a) + place, address, 4);
        });
        if (!kByteScales || bytes_left >= 4 * words) {
            b_.for_words(first, words, [&](uint32_t place, const void *address, int) {
                visit(offsetof(ScaleChunk, b) + place, address, 4);
            });
        } else {
            // Padding may hold NaN, which would spoil the zeros that TMA puts past K, so it is replaced by zeros.
            b_.for_words(first, words, [&](uint32_t place, const void *address, int word) {
                const int bytes = min(max(bytes_left - 4 * word, 0), 4);
                visit(offsetof(ScaleChunk, b) + place, bytes == 0 ? params_.b_scales.data : address, bytes);
            });
        }
    }

  private:
    const smm_hopper_params &params_;
    const Work &work_;
    const ScaleShare<kAScaleEntries, ScaleChunk::kAPitch> a_;
    const ScaleShare<kBScaleEntries, ScaleChunk::kBPitch> b_;
};

/// An operand with no scales is never copied, and finds these. All the consumers' threads call it, during set-up.
static __device__ __forceinline__ void smm_fill_unit_scales(const smm_hopper_params &params) {
    if ((kAScaleEntries > 0 && params.a_scales.data == nullptr) || params.b_scales.data == nullptr) {
        float4 *quads = reinterpret_cast<float4 *>(smm_shared().scales);
        for (uint32_t i = threadIdx.x; i < sizeof smm_shared().scales / sizeof(float4); i += kConsumerThreads) {
            quads[i] = {1, 1, 1, 1};
        }
    }
}

static __device__ __forceinline__ void smm_load_scales(const smm_hopper_params &params) {
    ScaleRing chunks;
    bool started = false;
    for (WorkRing works;;) {
        const Work work = smm_read_work(works);
        works.release();
        if (work.rows == 0) {
            break;
        }
        const TileScales scales(params, work);
        if (!started) {
            if (params.early_steps > 0 && !smm_shared().loading) {  // As in smm_prefetch_early().
                scales.for_chunk(0, [](uint32_t, const void *address, int) { smm_prefetch_l2(address); });
            }
            __syncwarp();
            smm_grid_dependency_wait();
            started = true;
        }
#pragma unroll 1
        for (int step = 0; step < work.steps; step += kChunkSteps, chunks.advance()) {
            chunks.wait_empty();
            const uint32_t chunk = smm_shared_address(&smm_shared().scales[chunks.slot]);
            scales.for_chunk(step, [chunk](uint32_t place, const void *address, int bytes) {
                smm_cp_async_word(chunk + place, address, bytes);
            });
            smm_cp_async_mbarrier_arrive(chunks.full());
        }
    }
    smm_cp_async_wait_all();
}
