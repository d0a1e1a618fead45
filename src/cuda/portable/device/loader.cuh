// Copies one step of a tile into a stage of shared memory, still packed. Every thread of the block takes a part.
//
// Bytes past the end of K become zeros. Rows of A that do not exist are left as they were: they reach no stored sum.
#pragma once

#include "cuda/device/ptx/shared.cuh"
#include "cuda/portable/device/instructions.cuh"
#include "cuda/portable/device/tiles.cuh"

constexpr bool kDecodesB = kKind == SMM_PORTABLE_DECODE_FP4 || kKind == SMM_PORTABLE_DECODE_FP8;
constexpr bool kWidensIntegers = smm_portable_widens_integers(kKind);
constexpr int kABytes = kGeometry.a_bytes;
constexpr int kBBytes = kGeometry.b_bytes;
constexpr int kBScaleBytes = kGeometry.b_scale_bytes;

/// The offset in a stage of a row's 16-byte chunk. Chunks trade places so that the rows read together use all banks.
static __device__ __forceinline__ uint32_t smm_a_chunk(uint32_t row, uint32_t chunk) {
    return kStageA + row * kABytes + (chunk ^ (kWidensIntegers ? row % 2 * 4 : row % 8)) * 16;
}

static __device__ __forceinline__ uint32_t smm_b_chunk(uint32_t row, uint32_t chunk) {
    const uint32_t swizzle = kKind == SMM_PORTABLE_DECODE_FP4    ? row & 2
                             : kKind == SMM_PORTABLE_DECODE_FP8  ? row % 2 * 4
                             : kKind == SMM_PORTABLE_DECODE_INT4 ? row / 2 % 4
                             : kKind == SMM_PORTABLE_DECODE_INT8 ? row % 4 * 2
                                                                 : row % 8;
    return kStageB + row * kBBytes + (chunk ^ swizzle) * 16;
}

/// One chunk from each of several rows, for an operand with kRowBytes to a step.
template <int kRows, int kRowBytes>
struct ChunkCopier {
    static constexpr int kChunks = kRowBytes / 16;
    static constexpr int kRowStep = kThreads / kChunks;
    static constexpr int kPasses = kRows / kRowStep;
    static_assert(kRowStep % 8 == 0 && kRows % kRowStep == 0, "all of a thread's rows must share one swizzle");

    const char *source;
    uint32_t row_stride;
    int32_t bytes_left;  // From `source` to the end of K.
    uint32_t target;

    static __device__ __forceinline__ int chunk() {
        return static_cast<int>(threadIdx.x) % kChunks;
    }

    static __device__ __forceinline__ int row(int pass) {
        return static_cast<int>(threadIdx.x) / kChunks + pass * kRowStep;
    }

    __device__ __forceinline__ void aim(const char *data, OperandPlace place, int k_bytes, int chunk_offset) {
        constexpr int kBits = 8 * kRowBytes / kStepK;
        source = data + (place.first * kBits >> 3) + chunk_offset;
        row_stride = static_cast<uint32_t>(place.row_stride * kBits >> 3);
        bytes_left = k_bytes - chunk_offset;
    }

    template <bool kWhole>
    __device__ __forceinline__ void copy(uint32_t stage, int pass, uint32_t stored_row, uint32_t offset,
                                         bool wanted) const {
        const int bytes = kWhole ? 16 : min(max(bytes_left - static_cast<int>(offset), 0), 16);
        smm_cp_async_chunk(stage + target + pass * kRowStep * kRowBytes,
                           smm_mad_wide(stored_row, row_stride, source + offset), bytes, wanted);
    }
};

__device__ const float smm_unit_scale = 1.0F;

/// One row's f32 scale for each step.
struct StepScales {
    const float *first;
    int64_t stride;

    __device__ __forceinline__ void aim(const smm_portable_operand &operand, const smm_tile &tile, uint32_t row) {
        const bool present = operand.layout.scales.type == SMM_TYPE_F32;
        const float *scales = reinterpret_cast<const float *>(operand.scales);
        first = present ? scales + smm_tile_scale_index(operand, tile, row, tile.k_begin / kStepK) : &smm_unit_scale;
        stride = operand.layout.scales.k_stride;
    }

    __device__ __forceinline__ void copy(uint32_t target, uint32_t step, bool wanted, bool exists = true) const {
        smm_cp_async_word_if(target, first + step * stride, exists ? 4 : 0, wanted);
    }
};

/// One row's one-byte scales, four or eight to a step. Every layout has them in runs of four along K, so they travel as
/// the aligned words that hold them.
struct ByteScales {
    const char *words;
    uint32_t word_stride;
    int lead;  // The bytes of the first word that come before the row's own.
    int end;
    uint32_t step_words;

    __device__ __forceinline__ void aim(const smm_portable_operand &operand, const smm_tile &tile, uint32_t row) {
        const smm_scales &scales = operand.layout.scales;
        const int64_t index = smm_tile_scale_index(operand, tile, row, 0);
        lead = static_cast<int>(index & 3);
        words = operand.scales + (index - lead);
        word_stride = static_cast<uint32_t>(smm_scale_offset(&scales, operand.k_blocks, 0, 4));
        end = lead + operand.k_blocks;
        step_words = scales.block_k == 16 ? 2 : 1;
    }

    template <bool kWhole>
    __device__ __forceinline__ void copy(uint32_t target, uint32_t step, bool wanted) const {
#pragma unroll
        for (uint32_t i = 0; i < kBScaleBytes / 4; i++) {
            const uint32_t word = step * step_words + i;
            const int bytes = kWhole ? 4 : min(max(end - 4 * static_cast<int>(word), 0), 4);
            smm_cp_async_word_if(target + 4 * i, smm_mad_wide(word, word_stride, words), bytes,
                                 wanted && i < step_words + (lead != 0));
        }
    }
};

template <bool kByteScales>
class Loader {
  public:
    __device__ __forceinline__ Loader(const smm_portable_params &params, const smm_tile &tile)
        : a_rows_(tile.rows - a_.row(0)), remainders_(kDecodesB && params.a_has_remainders) {
        const smm_grouping grouping = params.schedule.grouping;
        const int a_bytes = kDecodesB ? (tile.k_size + 63) / 64 * 128 << remainders_ : tile.k_size * (kABytes / kStepK);
        a_.aim(params.a.data, {params.a, grouping, tile}, a_bytes,
               (a_.chunk() / 8 * 128 << remainders_) + a_.chunk() % 8 * 16);
        a_.source = smm_mad_wide(tile.row + a_.row(0), a_.row_stride, a_.source);
        a_.target = smm_a_chunk(a_.row(0), a_.chunk());
        const int b_bytes = (tile.k_size * (2 * kBBytes / kStepK) + 1) / 2;
        b_.aim(params.b.data, {params.b, grouping, tile}, b_bytes, b_.chunk() * 16);
        b_.target = smm_b_chunk(b_.row(0), b_.chunk());
#pragma unroll
        for (int pass = 0; pass < b_.kPasses; pass++) {
            b_rows_[pass] = smm_b_row(params, tile, b_.row(pass));
        }
        // A step's last word of scales may reach three scales further.
        whole_steps_ = max(tile.k_size - (kByteScales ? 3 * 32 : 0), 0) / kStepK;
        const int row = static_cast<int>(threadIdx.x) % kTileN;
        if constexpr (kByteScales) {
            byte_scales_.aim(params.b, tile, smm_b_row(params, tile, row));
        } else if constexpr (kBScaleBytes != 0) {
            if (threadIdx.x < kTileN) {
                step_scales_.aim(params.b, tile, smm_b_row(params, tile, row));
            }
            if (kKind == SMM_PORTABLE_FP8 && (kThreads == kTileN || threadIdx.x >= kTileN)) {
                (kThreads == kTileN ? a_scales_ : step_scales_).aim(params.a, tile, smm_a_row(tile, row));
            }
        }
    }

    /// 1 if each step of K takes two turns, the second for A's remainders; otherwise 0.
    __device__ __forceinline__ uint32_t remainders() const {
        return remainders_;
    }

    /// How many steps lie clear of the end of K. Their copies are much cheaper to issue.
    __device__ __forceinline__ uint32_t whole_steps() const {
        return whole_steps_;
    }

    __device__ __forceinline__ const ByteScales &byte_scales() const {
        return byte_scales_;
    }

    /// Brings the start of B into L2. A row's threads each take a step.
    __device__ __forceinline__ void prefetch_b(const Work &work) const {
        const uint32_t step = work.first_step + b_.chunk();
#pragma unroll
        for (int pass = 0; pass < b_.kPasses; pass++) {
            if (step < work.end_step) {
                smm_prefetch_l2(
                    smm_mad_wide(b_rows_[pass], b_.row_stride, b_.source - b_.chunk() * 16 + step * kBBytes));
            }
        }
    }

    /// Starts a turn's copies, if they are `wanted`. `stage` is a shared-memory address.
    template <bool kWhole>
    __device__ __forceinline__ void copy(uint32_t stage, uint32_t turn, bool wanted) const {
        copy_elements<kWhole>(stage, turn, wanted);
        const uint32_t scale_target = stage + kStageBScales + threadIdx.x * kBScaleBytes;
        if constexpr (kByteScales) {
            byte_scales_.copy<kWhole>(scale_target, turn >> remainders_, wanted);
        } else if constexpr (kBScaleBytes != 0) {
            step_scales_.copy(scale_target, turn >> remainders_, wanted);
        }
    }

    /// For two FP8 operands: starts copying a step's scales, or zeros unless it `exists`.
    __device__ __forceinline__ void copy_both_scales(uint32_t stage, uint32_t step, bool wanted, bool exists) const {
        // In a block of twice kTileN threads, the second half copies A's scales, which follow B's.
        step_scales_.copy(stage + kStageBScales + threadIdx.x * 4, step, wanted, exists);
        if constexpr (kThreads == kTileN) {
            a_scales_.copy(stage + kStageAScales + threadIdx.x * 4, step, wanted && threadIdx.x < kTileM, exists);
        }
    }

    template <bool kWhole>
    __device__ __forceinline__ void copy_elements(uint32_t stage, uint32_t turn, bool wanted) const {
        const uint32_t step = turn >> remainders_;
#pragma unroll
        for (int pass = 0; pass < b_.kPasses; pass++) {
            b_.template copy<kWhole>(stage, pass, b_rows_[pass], step * kBBytes, wanted);
        }
        const uint32_t a_offset = (step * kABytes << remainders_) + (turn & remainders_) * 128;
#pragma unroll
        for (int pass = 0; pass < a_.kPasses; pass++) {
            a_.template copy<kWhole>(stage, pass, pass * a_.kRowStep, a_offset, wanted && pass * a_.kRowStep < a_rows_);
        }
    }

  private:
    ChunkCopier<kTileM, kABytes> a_;
    ChunkCopier<kTileN, kBBytes> b_;
    int a_rows_;  // From the first that this thread copies.
    uint32_t remainders_;
    uint32_t whole_steps_;
    uint32_t b_rows_[decltype(b_)::kPasses];
    StepScales step_scales_ = {};
    StepScales a_scales_ = {};
    ByteScales byte_scales_ = {};
};
