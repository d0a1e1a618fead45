// Reading a row's vectors, and moving them to a product's input as they are or quantised.
#pragma once

#include <type_traits>

#include "cuda/convert/device/codec.cuh"
#include "cuda/device/warp.cuh"
#include "cuda/moe/device/expanded.cuh"
#include "cuda/moe/device/params.h"

/// SMM_TYPE_NONE stands for bytes that are not quantised: they are copied or, if they are FP8, expanded.
constexpr smm_type kSourceType = SMM_SOURCE_TYPE;
constexpr bool kCopies = kSourceType == SMM_TYPE_NONE;
constexpr int kSourceBits = kCopies ? 8 : smm_width_of(kSourceType);

/// Reads the first `elements` of a vector, which need only be aligned to those, and zeros the rest.
template <int kElements>
SMM_DEVICE smm_chunk<kSourceBits, kElements> smm_read_vector(const char *address, int32_t elements) {
    smm_chunk<kSourceBits, kElements> chunk = {};
    if (elements >= kElements && reinterpret_cast<uintptr_t>(address) % 16 == 0) {
        smm_load_vectors(address, chunk.words);
    } else if (elements > 0) {
        const auto *units = reinterpret_cast<const typename decltype(chunk)::unit *>(address);
#pragma unroll 1
        for (int i = 0; i < kElements; i++) {
            smm_shift_in(chunk, i < elements ? __ldca(units + i) : 0);
        }
    }
    return chunk;
}

/// A thread's part of a row that keeps its order. It stands where an ExpandedVector would.
template <typename Chunk>
struct PlainVector {
    const smm_moe_rows &target;
    const Chunk &chunk;

    __device__ __forceinline__ PlainVector(const smm_moe_rows &rows, const Chunk &result)
        : target(rows), chunk(result) {}

    static __device__ __forceinline__ uint32_t start_of(uint32_t column) {
        return column;
    }

    __device__ __forceinline__ void store_if(bool wanted, uint32_t row, uint32_t column) const {
        char *first = target.data + row * target.row_bytes + column * (Chunk::word_count / 4);
#pragma unroll
        for (int i = 0; i < Chunk::word_count; i += 4) {
            const uint32_t *words = chunk.words + i;
            smm_store_global_if(wanted, first + 4 * i, uint4{words[0], words[1], words[2], words[3]});
        }
    }
};

/// A block's passage over some consecutive rows of a move's source. Every thread of the block makes each call.
/// With kInPlace, a row of the target may start where that of the source does.
template <bool kInPlace>
class RowMover {
  public:
    /// It reads nothing, but prefetches this thread's first vector, so it may come before the wait.
    __device__ __forceinline__ RowMover(const smm_moe_move &move, uint32_t row_vectors, uint32_t row_units,
                                        uint32_t first_row, uint32_t rows)
        : move_(move), row_vectors_(row_vectors), row_units_(row_units), first_row_(first_row), rows_(rows) {
        first_ = place_of(threadIdx.x);
        smm_prefetch_l2_if(elements_at(first_) > 0, address_of(first_));
    }

    __device__ __forceinline__ void keep_rows(uint32_t rows) {
        rows_ = min(rows_, rows);
    }

    /// Starts the first loads.
    __device__ __forceinline__ void start() {
        loaded_ = kReadsAhead ? read(first_) : Chunk{};
        if (!kCopies && row_units_ > 0 && move_.rule == SMM_SCALE_GIVEN && move_.source_scales != nullptr) {
            given_scale_ = __ldca(static_cast<const float *>(move_.source_scales));
        }
    }

    /// Where a scale spans several blocks of 128, this raises `amaxes`, which start as zeros, to that of each row.
    template <smm_type kType = kSourceType>
    __device__ __forceinline__ void find_row_amaxes(uint32_t *amaxes) const {
        if constexpr (kType != SMM_TYPE_NONE) {
            if (has_row_scales()) {
                for_each_vector([&](Place at, const Chunk &chunk) {
                    float values[SMM_MOE_MOVED_COLUMNS];
                    const uint32_t amax = decode<kType>(chunk, values);
                    if (at.row < rows_ && threadIdx.x % kBlockLanes == 0) {
                        atomicMax(&amaxes[at.row], amax);
                    }
                });
            }
        }
    }

    /// `for_targets(row, first, stride, write)` must call `write(target_row)` for every `stride`th place, from `first`
    /// on, that a row goes to. Rows are counted from the first. If `keeps_rows`, only the scales go to those places. A
    /// barrier must stand between find_row_amaxes() and this.
    template <typename ForTargets, smm_type kType = kSourceType>
    __device__ __forceinline__ void move(const uint32_t *amaxes, bool keeps_rows, ForTargets for_targets) const {
        for_each_vector([&](Place at, const Chunk &chunk) {
            const auto store = [&](const auto &result) {
                using Plain = PlainVector<std::remove_cvref_t<decltype(result)>>;
                const std::conditional_t<kExpands, ExpandedVector, Plain> vector(move_.target, result);
                const bool exists = elements_at({at.row, vector.start_of(at.column)}) > 0;
                const auto write = [&](uint32_t row) { vector.store_if(exists, row, at.column); };
                if constexpr (kInPlace) {
                    __syncthreads();  // Codes take less room than values, and so land on what other warps read.
                }
                if (keeps_rows) {
                    write(first_row_ + at.row);
                } else {
                    for_targets(at.row, 0, 1, write);
                }
            };
            if constexpr (kType == SMM_TYPE_NONE) {
                store(chunk);
            } else if (kExpands && move_.target.type == kType) {
                store(chunk);
            } else {
                const uint32_t scale_code = quantize<kType>(chunk, amaxes + min(at.row, rows_ - 1), store);
                const uint32_t block = at.column / SMM_D_SCALE_BLOCK;
                if (block < move_.scale_count && elements_at({at.row, block * SMM_D_SCALE_BLOCK}) > 0) {
                    for_targets(at.row, threadIdx.x % kBlockLanes, kBlockLanes, [&](uint32_t row) {
                        reinterpret_cast<uint32_t *>(move_.scales.data + row * move_.scales.row_bytes)[block] =
                            scale_code;
                    });
                }
            }
        });
    }

  private:
    using Chunk = smm_chunk<kSourceBits, SMM_MOE_MOVED_COLUMNS>;
    static constexpr bool kReadsAhead = kSourceBits < 32;  // Two vectors of f32 would not fit in the registers.
    static constexpr int kBlockLanes = SMM_D_SCALE_BLOCK / SMM_MOE_MOVED_COLUMNS;

    struct Place {
        uint32_t row;  ///< Counted from the first.
        uint32_t column;
    };

    __device__ __forceinline__ Place place_of(uint32_t vector) const {
        const uint32_t row = vector / row_vectors_;
        return {row, (vector - row * row_vectors_) * SMM_MOE_MOVED_COLUMNS};
    }

    __device__ __forceinline__ int32_t elements_at(Place at) const {
        return at.row < rows_ ? static_cast<int32_t>(row_units_ - at.column) : 0;
    }

    __device__ __forceinline__ const char *address_of(Place at) const {
        return move_.source.data + (first_row_ + at.row) * move_.source.row_bytes + at.column * (kSourceBits / 8);
    }

    __device__ __forceinline__ Chunk read(Place at) const {
        return smm_read_vector<SMM_MOE_MOVED_COLUMNS>(address_of(at), elements_at(at));
    }

    __device__ __forceinline__ bool has_row_scales() const {
        return move_.scale_count == 1 && move_.k > SMM_D_SCALE_BLOCK;
    }

    /// Whole warps make each turn, or in place the whole block, and the next turn's loads are in flight meanwhile.
    template <typename Visit>
    __device__ __forceinline__ void for_each_vector(Visit visit) const {
        const uint32_t vectors = rows_ * row_vectors_;
        Place at = first_;
        Chunk chunk = loaded_;
#pragma unroll 1
        for (uint32_t first = kInPlace ? 0 : threadIdx.x / 32 * 32; first < vectors; first += blockDim.x) {
            const Place this_place = at;
            const Chunk this_chunk = kReadsAhead ? chunk : read(at);
            if (first + blockDim.x < vectors) {
                at = place_of(first + blockDim.x + (kInPlace ? threadIdx.x : smm_lane()));
                chunk = kReadsAhead ? read(at) : Chunk{};
            }
            visit(this_place, this_chunk);
        }
    }

    /// Returns the amax of the block of 128 that the vector is part of.
    template <smm_type kType>
    static __device__ __forceinline__ uint32_t decode(const Chunk &chunk, float (&values)[SMM_MOE_MOVED_COLUMNS]) {
        smm_decode_chunk<kType>(chunk, values);
        uint32_t amax = 0;
#pragma unroll
        for (const float value : values) {
            amax = smm_amax_with(amax, value, false);
        }
#pragma unroll
        for (int distance = 1; distance < kBlockLanes; distance *= 2) {
            amax = max(amax, __shfl_xor_sync(kAllLanes, amax, distance));
        }
        return amax;
    }

    /// Calls `store` with the elements, and returns the bits of the scale.
    template <smm_type kType, typename Store>
    __device__ __forceinline__ uint32_t quantize(const Chunk &chunk, const uint32_t *row_amax, Store store) const {
        float values[SMM_MOE_MOVED_COLUMNS];
        const uint32_t block_amax = decode<kType>(chunk, values);
        const smm_scaling scaling = smm_moe_scaling(&move_);
        const smm_block_scale scale = move_.rule == SMM_SCALE_GIVEN
                                          ? smm_given_scale(&scaling, given_scale_, 1.0F)
                                          : smm_find_scale(&scaling, has_row_scales() ? *row_amax : block_amax, 1.0F);
#pragma unroll
        for (float &value : values) {
            value = __fmul_rn(value, scale.factor);
        }
        if (!kExpands && kType == SMM_TYPE_BF16 && move_.target.type == SMM_TYPE_F16) {
            smm_chunk<16, SMM_MOE_MOVED_COLUMNS> result;
            smm_encode_chunk<SMM_TYPE_F16>(values, result);
            store(result);
        } else {
            smm_chunk<8, SMM_MOE_MOVED_COLUMNS> result;
            smm_with_type<SMM_TYPES_FP8>(move_.target.type,
                                         [&]<smm_type kResult>() { smm_encode_chunk<kResult>(values, result); });
            store(result);
        }
        return scale.code;
    }

    const smm_moe_move &move_;
    uint32_t row_vectors_;
    uint32_t row_units_;
    uint32_t first_row_;
    uint32_t rows_;
    Place first_;
    Chunk loaded_;
    float given_scale_ = 1.0F;
};
