// Writing vectors as an smm_expansion. Four neighbouring threads hold a run, and thread q its elements from 16q on.
#pragma once

#include "cuda/convert/device/codec.cuh"
#include "cuda/convert/device/expand.cuh"
#include "cuda/device/decode/fp8.cuh"
#include "cuda/device/warp.cuh"
#include "cuda/moe/device/params.h"

#ifdef SMM_EXPANDS
constexpr bool kExpands = true;
#else
constexpr bool kExpands = false;
#endif

/// A thread's part of an expanded run. The whole warp makes them together. A thread writes only where those that it has
/// traded with have read, so the target may be the source.
class ExpandedVector {
    static_assert(SMM_EXPAND_RUN == 4 * SMM_MOE_MOVED_COLUMNS);

  public:
    /// From 16-bit values, or from codes of the target's type of FP8.
    template <int kBits>
    __device__ __forceinline__ ExpandedVector(const smm_moe_rows &target,
                                              const smm_chunk<kBits, SMM_MOE_MOVED_COLUMNS> &chunk)
        : target_(target) {
        // Pair i of each eight holds its elements i and i + 4.
        uint32_t pairs[2][4];
#pragma unroll
        for (int eight = 0; eight < 2; eight++) {
            if constexpr (kBits == 8) {
                smm_with_type<SMM_TYPES_FP8>(target.type, [&]<smm_type kType>() {
                    smm_decode_fp8<kType>(chunk.words[2 * eight], chunk.words[2 * eight + 1], pairs[eight]);
                });
            } else {
                const uint32_t *words = chunk.words + 4 * eight;
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    pairs[eight][i] = __byte_perm(words[i / 2], words[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632);
                }
            }
        }
        if (interleaves()) {
            trade_with_neighbour(pairs);
        } else if (kBits == 8 && is_in_order()) {
#pragma unroll
            for (int eight = 0; eight < 2; eight++) {
                const uint32_t *own = pairs[eight];
                halves_[eight] = {__byte_perm(own[0], own[1], 0x5410), __byte_perm(own[2], own[3], 0x5410),
                                  __byte_perm(own[0], own[1], 0x7632), __byte_perm(own[2], own[3], 0x7632)};
            }
        } else {
#pragma unroll
            for (int eight = 0; eight < 2; eight++) {
                smm_transpose_quad(pairs[eight], 1);
                halves_[eight] = {pairs[eight][0], pairs[eight][1], pairs[eight][2], pairs[eight][3]};
            }
        }
    }

    /// The first column of the run that holds `column`.
    static __device__ __forceinline__ uint32_t start_of(uint32_t column) {
        return column / SMM_EXPAND_RUN * SMM_EXPAND_RUN;
    }

    /// `column` is where the thread's elements were.
    __device__ __forceinline__ void store_if(bool wanted, uint32_t row, uint32_t column) const {
        const uint32_t q = threadIdx.x % 4;
        const uint32_t in_run = interleaves() ? q / 2 * 64 + q % 2 * 16 : q * (is_in_order() ? 32 : 16);
        char *first = target_.data + row * target_.row_bytes + (2 * start_of(column) + in_run);
        smm_store_global_if(wanted, first, halves_[0]);
        smm_store_global_if(wanted, first + (interleaves() ? 32 : is_in_order() ? 16 : 64), halves_[1]);
    }

  private:
    __device__ __forceinline__ bool interleaves() const {
        return target_.expansion == SMM_EXPANSION_INTERLEAVED;
    }

    __device__ __forceinline__ bool is_in_order() const {
        return target_.expansion == SMM_EXPANSION_IN_ORDER;
    }

    /// Two threads hold 32 elements. The first gets the even pairs of all four eights, and the second the odd ones.
    __device__ __forceinline__ void trade_with_neighbour(const uint32_t (&pairs)[2][4]) {
        const bool is_second = threadIdx.x % 2 != 0;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t words[4];
#pragma unroll
            for (int eight = 0; eight < 2; eight++) {
                const uint32_t even = pairs[eight][2 * half];
                const uint32_t odd = pairs[eight][2 * half + 1];
                const uint32_t received = __shfl_xor_sync(kAllLanes, is_second ? even : odd, 1);
                words[eight] = is_second ? received : even;
                words[2 + eight] = is_second ? odd : received;
            }
            halves_[half] = {words[0], words[1], words[2], words[3]};
        }
    }

    const smm_moe_rows &target_;
    uint4 halves_[2];
};
