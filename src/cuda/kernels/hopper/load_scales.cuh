// The two warps that copy scales into chunks, a word at a time. Unlike TMA, that takes any strides and any first row.
#pragma once

#include "cuda/kernels/hopper/shared_memory.cuh"
#include "cuda/kernels/ptx/grid.cuh"

static __device__ const float kUnitScale = 1.0F;

/// The words of a chunk along K.
struct WordRange {
    int first;
    int count;
};

static __device__ __forceinline__ WordRange smm_chunk_words(const smm_hopper_params &params, const Work &work,
                                                            int step) {
    const int k = work.k + step * kTileK;
    if constexpr (kByteScales) {
        return {k >> (6 + params.b_scales.k_shift), kChunkWords >> params.b_scales.k_shift};
    } else {
        return {k / SMM_HOPPER_SCALE_K, min(kChunkWords, work.steps - step)};
    }
}

/// Calls `visit(entry, word, address, bytes)` for this thread's share of a chunk. `row_of` gives an entry's stored row.
template <typename RowOf, typename Visit>
static __device__ __forceinline__ void smm_for_scale_words(const smm_scale_words &source, int group, int entries,
                                                           WordRange words, RowOf row_of, Visit visit) {
    const unsigned char *data =
        source.data != nullptr ? source.data : reinterpret_cast<const unsigned char *>(&kUnitScale);
    const unsigned char *start = data + group * source.group_stride + words.first * source.word_stride;
    const int thread = threadIdx.x % kScaleThreads;
    if (!kByteScales && source.k_fastest) {
        const int word = thread % kChunkWords;
        start += word * source.word_stride;
#pragma unroll 2
        for (int entry = thread / kChunkWords; entry < entries && word < words.count;
             entry += kScaleThreads / kChunkWords) {
            visit(entry, word, start + row_of(entry) * source.row_stride, 4);
        }
        return;
    }
#pragma unroll 1
    for (int entry = thread; entry < entries; entry += kScaleThreads) {
        const uint32_t row = row_of(entry);
        const unsigned char *address = kByteScales && source.tiled
                                           ? start + row / 128 * source.row_stride + (row % 32 * 16 + row / 32 % 4 * 4)
                                           : start + (row >> source.row_shift) * source.row_stride;
#pragma unroll
        for (int word = 0; word < kChunkWords; word++, address += source.word_stride) {
            // Padding may hold NaN, which would spoil the zeros that TMA puts past K, so it is replaced by zeros.
            const int bytes = kByteScales ? min(max(source.row_bytes - 4 * (words.first + word), 0), 4) : 4;
            if (word < words.count) {
                visit(entry, word, bytes == 0 ? data : address, bytes);
            }
        }
    }
}

/// Calls `visit(place in the chunk, address, bytes)` for both operands.
template <typename Visit>
static __device__ __forceinline__ void smm_for_chunk(const smm_hopper_params &params, const Work &work, int step,
                                                     Visit visit) {
    const WordRange words = smm_chunk_words(params, work, step);
    if constexpr (kAScaleEntries > 0) {
        smm_for_scale_words(
            params.a_scales, work.group, work.rows, words, [&](int entry) { return work.row + entry; },
            [&](int entry, int word, const void *address, int bytes) {
                visit(offsetof(ScaleChunk, a) + (word * ScaleChunk::kAPitch + entry) * 4, address, bytes);
            });
    }
    const int columns = min(kTileN, params.epilogue.n - work.column);
    smm_for_scale_words(
        params.b_scales, work.group, (columns + kColumnsPerBScale - 1) / kColumnsPerBScale, words,
        [&](int entry) {
            const int column = smm_true_column(params.epilogue.half_n, work.column + entry * kColumnsPerBScale);
            return smm_stored_row(params.b_scales.row_order, column);
        },
        [&](int entry, int word, const void *address, int bytes) {
            visit(offsetof(ScaleChunk, b) + (word * ScaleChunk::kBPitch + entry) * 4, address, bytes);
        });
}

static __device__ __forceinline__ void smm_load_scales(const smm_hopper_params &params) {
    WorkRing works;
    if (params.early_steps > 0) {  // As in smm_prefetch_early().
        const Work work = smm_read_work(works);
        const int steps = min(min(params.early_steps, work.steps), Shared::kScaleSlots * kChunkSteps);
#pragma unroll 1
        for (int step = 0; step < steps && !smm_shared().loading; step += kChunkSteps) {
            smm_for_chunk(params, work, step, [](int, const void *address, int) { smm_prefetch_l2(address); });
        }
    }
    __syncwarp();
    smm_grid_dependency_wait();
    for (ScaleRing chunks;;) {
        const Work work = smm_read_work(works);
        works.release();
        if (work.rows == 0) {
            break;
        }
#pragma unroll 1
        for (int step = 0; step < work.steps; step += kChunkSteps, chunks.advance()) {
            chunks.wait_empty();
            const uint32_t chunk = smm_shared_address(&smm_shared().scales[chunks.slot]);
            smm_for_chunk(params, work, step, [chunk](int place, const void *address, int bytes) {
                smm_cp_async_word(chunk + place, address, bytes);
            });
            smm_cp_async_mbarrier_arrive(chunks.full());
        }
    }
    smm_cp_async_wait_all();
}
