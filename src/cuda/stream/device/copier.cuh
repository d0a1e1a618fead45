// Copies the steps of an operand's rows, and their scales, into stages of shared memory. One warp does it all.
//
// Bytes past the end of K become zeros. Rows that a tile lacks hold anything: they reach no stored sum.
#pragma once

#include "cuda/device/ptx/shared.cuh"
#include "cuda/device/warp.cuh"
#include "cuda/portable/device/instructions.cuh"
#include "cuda/stream/device/params.h"

/// Returns `value`, in a way that hides where it came from. The compiler would otherwise work it out afresh in each
/// turn.
static __device__ __forceinline__ uint32_t smm_kept(uint32_t value) {
    return __shfl_sync(kAllLanes, value, smm_lane());
}

/// How a stage holds the rows of an operand.
template <smm_stream_format kFormat, int kStepK>
struct StagedRows {
    static constexpr smm_stream_traits kTraits = smm_stream_traits_of(kFormat);
    static constexpr bool kIsInteger = smm_stream_is_integer(kFormat);
    static constexpr int kRowBytes = kStepK * kTraits.bits / 8;
    static constexpr int kScaleBytes = kStepK / SMM_STREAM_SPAN * kTraits.span_scale_bytes;
    /// Chunks trade places so that the two rows read together use all banks. This is what an odd row flips in an
    /// offset.
    static constexpr uint32_t kOddRowFlip = kTraits.bits == 16 ? 32 : kTraits.bits == 8 ? 16 : kRowBytes > 64 ? 64 : 0;

    static_assert(kFormat != SMM_STREAM_INT4_G32 || kRowBytes == 64, "its flips must repeat with each pass of copies");

    /// The offset of a row's 16-byte chunk.
    static __device__ __forceinline__ uint32_t chunk_at(uint32_t row, uint32_t chunk) {
        // Of INT4_G32, the same chunk of eight rows is read together.
        const uint32_t line_flip = kTraits.bits == 16               ? chunk / 8 % 2 * 16
                                   : kFormat == SMM_STREAM_INT4_G32 ? row / 2 % 4 * 16
                                                                    : 0;
        return (row * kRowBytes + chunk * 16) ^ (row % 2 * kOddRowFlip) ^ line_flip;
    }
};

/// A lane copies the same chunk, and the same word of scales, of several rows: one in each pass.
template <smm_stream_format kFormat, int kRows, int kStepK>
class StepCopier {
    using Rows = StagedRows<kFormat, kStepK>;
    static constexpr int kChunks = Rows::kRowBytes / 16;
    static constexpr int kWords = Rows::kScaleBytes == 0 ? 1 : Rows::kScaleBytes / 4;
    static constexpr int kScalePassRows = 32 / kWords;
    static constexpr int kScalePasses =
        Rows::kScaleBytes == 0 || Rows::kIsInteger ? 0 : (kRows + kScalePassRows - 1) / kScalePassRows;

  public:
    static constexpr int kPassRows = 32 / kChunks;
    static constexpr int kPasses = kRows / kPassRows;

    __device__ __forceinline__ StepCopier() : target_(smm_kept(Rows::chunk_at(first_row(), smm_lane() % kChunks))) {}

    /// The tile's row that this lane copies in its first pass.
    static __device__ __forceinline__ int first_row() {
        return smm_lane() / kChunks;
    }

    /// Turns to a `step` of a tile whose stored rows will be counted from `row`. Lane r gives the `scale_row` where the
    /// scales of the tile's row r are.
    __device__ __forceinline__ void aim(const smm_stream_operand &operand, int group, uint32_t row, uint32_t scale_row,
                                        uint32_t step, uint32_t k) {
        const uint32_t offset = step * Rows::kRowBytes + smm_lane() % kChunks * 16;
        source_ = operand.data + group * operand.group_stride + offset + uint64_t{row} * operand.row_stride;
        bytes_left_ = static_cast<int>(k / 2 * (Rows::kTraits.bits / 4) - offset);
        const smm_stream_scales &scales = operand.scales;
        const uint32_t word = step * kWords + smm_lane() % kWords;
        scales_ = scales.data + group * scales.group_stride + uint64_t{word} * scales.word_stride;
        scale_bytes_left_ =
            static_cast<int>((k * Rows::kTraits.span_scale_bytes + SMM_STREAM_SPAN - 1) / SMM_STREAM_SPAN - 4 * word);
        const uint32_t scale_offset = (scale_row >> scales.band_shift) * scales.band_stride +
                                      (scale_row & scales.row_mask) * scales.row_stride +
                                      scale_row / 32 % 4 * scales.quarter_stride;
#pragma unroll
        for (int pass = 0; pass < kScalePasses; pass++) {
            scale_offsets_[pass] = __shfl_sync(kAllLanes, scale_offset, smm_lane() / kWords + pass * kScalePassRows);
        }
    }

    __device__ __forceinline__ void advance(const smm_stream_operand &operand, uint32_t steps) {
        source_ += steps * Rows::kRowBytes;
        bytes_left_ -= static_cast<int>(steps * Rows::kRowBytes);
        scales_ = smm_mad_wide(steps * kWords, operand.scales.word_stride, scales_);
        scale_bytes_left_ -= static_cast<int>(steps * Rows::kScaleBytes);
    }

    /// Starts copying this lane's chunk of a pass, if it is `wanted`. `rows` is the address where the operand is
    /// staged.
    __device__ __forceinline__ void copy_chunk(const smm_stream_operand &operand, uint32_t rows, int pass,
                                               uint32_t stored_row, bool wanted) const {
        const int row = pass * kPassRows;
        const uint32_t target = ((rows + target_) ^ (row % 2 * Rows::kOddRowFlip)) + row * Rows::kRowBytes;
        smm_cp_async_chunk_or_zeros(target, smm_mad_wide(stored_row, operand.row_stride, source_), bytes_left_ > 0,
                                    wanted);
    }

    __device__ __forceinline__ void copy_scales(uint32_t scales) const {
        const uint32_t bytes = Rows::kTraits.scale == SMM_TYPE_F32 ? 4 : min(max(scale_bytes_left_, 0), 4);
#pragma unroll
        for (int pass = 0; pass < kScalePasses; pass++) {
            smm_cp_async_word_if(scales + 4 * smm_lane() + 128 * pass, scales_ + scale_offsets_[pass], bytes,
                                 kRows >= kScalePassRows || smm_lane() < kRows * kWords);
        }
    }

  private:
    const uint32_t target_;
    const char *source_;
    int bytes_left_;
    const char *scales_;
    int scale_bytes_left_;
    uint32_t scale_offsets_[kScalePasses + 1];
};
