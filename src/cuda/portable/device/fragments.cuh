// From a stage of shared memory to mma fragments of 16-bit values. Every conversion is exact.
//
// A reader's b() fills the warp's fragments of B for a whole step; its a() fills those of eight rows of A. The two
// agree on an order of K, which need not be the stored one. `stage` is an offset in shared memory.
#pragma once

#include "cuda/device/decode/weights.cuh"
#include "cuda/portable/device/loader.cuh"

constexpr int kSlices = kStepK / 16;

using AFragments = uint32_t[kSlices][2];
using BFragments = uint32_t[kFragmentsN][kSlices][4];

/// Chunks 4 * `quad` to 4 * `quad` + 3 of eight rows.
static __device__ __forceinline__ void smm_load_a_words(uint32_t stage, int fragment, int quad, uint32_t (&words)[4]) {
    const uint32_t chunk = smm_a_chunk(smm_warp_a_row() + smm_lane() % 8, 4 * quad + smm_lane() / 8);
    smm_ldmatrix_x4(smm_shared_address(smm_shared) + stage + chunk + 8 * fragment * kABytes, words);
}

/// Chunk 2 * `pair` of the upper and the lower eight rows, and then the next chunk of both.
static __device__ __forceinline__ void smm_load_b_words(uint32_t stage, int fragment, int pair, uint32_t (&words)[4]) {
    const uint32_t chunk = smm_b_chunk(smm_warp_b_row() + smm_lane() % 16, 2 * pair + smm_lane() / 16);
    smm_ldmatrix_x4(smm_shared_address(smm_shared) + stage + chunk + 16 * fragment * kBBytes, words);
}

template <smm_type kType>
struct Reader16Bit {
    static constexpr smm_type kMultiplied = kType;
    static constexpr bool kByteScales = false;
    static constexpr float kFactor = 1.0F;

    __device__ __forceinline__ explicit Reader16Bit(const ByteScales &) {}

    __device__ __forceinline__ void a(uint32_t stage, int fragment, AFragments &fragments) const {
#pragma unroll
        for (int quad = 0; quad < kSlices / 2; quad++) {
            uint32_t words[4];
            smm_load_a_words(stage, fragment, quad, words);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                fragments[2 * quad + i / 2][i % 2] = words[i];
            }
        }
    }

    __device__ __forceinline__ void b(uint32_t stage, BFragments &fragments) const {
#pragma unroll
        for (int i = 0; i < kFragmentsN * kSlices; i++) {
            smm_load_b_words(stage, i % kFragmentsN, i / kFragmentsN, fragments[i % kFragmentsN][i / kFragmentsN]);
        }
    }
};

/// Of each run of 64, a lane decodes 16 neighbouring elements, which share one scale. A is already in that order.
template <smm_type kElement, smm_type kScale>
struct ReaderDecoding : Reader16Bit<SMM_TYPE_BF16> {
    using Decoder = WeightDecoder<kElement, kScale>;
    static constexpr bool kByteScales = kScale != SMM_TYPE_F32;
    static constexpr float kFactor = Decoder::kFactor;

    uint32_t scale_offsets[2 * kFragmentsN];  // In a stage, for each of the lane's rows, in the first run.
    uint32_t run_scales;

    /// Each thread copies the scales of the row with its own number, so a warp knows where its rows' scales begin.
    __device__ __forceinline__ explicit ReaderDecoding(const ByteScales &copied)
        : Reader16Bit(copied), run_scales(2 * copied.step_words) {
#pragma unroll
        for (int i = 0; i < 2 * kFragmentsN; i++) {
            const uint32_t lead = __shfl_sync(kAllLanes, copied.lead, 8 * i + smm_lane() / 4);
            scale_offsets[i] =
                kStageBScales + smm_lane_b_row(i / 2, i % 2) * kBScaleBytes + lead + smm_lane() % 4 * run_scales / 4;
        }
    }

    __device__ __forceinline__ void b(uint32_t stage, BFragments &fragments) const {
#pragma unroll
        for (int run = 0; run < kStepK / 64; run++) {
#pragma unroll
            for (int i = 0; i < 2 * kFragmentsN; i++) {
                const uint32_t row = smm_lane_b_row(i / 2, i % 2);
                const uint32_t sixteen = 4 * run + smm_lane() % 4;
                uint32_t scale = 0;
                if constexpr (kByteScales) {
                    scale = Decoder::prepare_scale(smm_shared_at<uint8_t>(stage + scale_offsets[i] + run * run_scales));
                }
                decode(stage, row, sixteen, scale, &fragments[i / 2][4 * run], i % 2);
            }
        }
    }

    static __device__ __forceinline__ void decode(uint32_t stage, uint32_t row, uint32_t sixteen, uint32_t scale,
                                                  uint32_t (*slices)[4], int half) {
        uint4 codes = {};
        if constexpr (kElement == SMM_TYPE_E2M1) {
            const uint2 packed = smm_shared_at<uint2>(stage + smm_b_chunk(row, sixteen / 2) + sixteen % 2 * 8);
            codes = {packed.x, 0, packed.y, 0};
        } else {
            codes = smm_shared_at<uint4>(stage + smm_b_chunk(row, sixteen));
        }
        const uint32_t eights[2][2] = {{codes.x, codes.y}, {codes.z, codes.w}};
#pragma unroll
        for (int eight = 0; eight < 2; eight++) {
            uint32_t pairs[4];
            Decoder::decode(eights[eight], scale, pairs);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                slices[2 * eight + i / 2][i % 2 * 2 + half] = pairs[i];
            }
        }
    }
};
