// Decoders of e2m1. Every result is exact.
//
// Those that give pairs take elements in whatever order is cheapest: pair i holds elements i and i + 4 of eight. The
// order within a dot product is free, so the other operand is made to match.
#pragma once

#include "cuda/device/ptx/convert.cuh"

/// Decoding is limited by the pipe for logic, which a multiplication spares. ptxas gives a shift to whichever pipe the
/// whole kernel uses less, and in Hopper's the epilogues mislead it. So the factor is made from what it cannot know.
/// Short tiles have only uniform registers to spare for it. In tall ones a mere sum would be repeated in every step.
template <int kBits>
static __device__ __forceinline__ uint32_t smm_shift_left(uint32_t bits) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#if SMM_VARIANT_TILE_M <= 64
    const uint32_t factor = gridDim.z + ((1U << kBits) - 1);
#else
    const uint32_t factor = __brev(threadIdx.z + (1U << (31 - kBits)));
#endif
    uint32_t shifted;
    asm("mul.lo.u32 %0, %1, %2;" : "=r"(shifted) : "r"(bits), "r"(factor));
    return shifted;
#else
    return bits << kBits;
#endif
}

/// Eight e2m1 codes, each times 2^-126: the magnitude goes to bf16's lowest exponent bits and top mantissa bit, where
/// 0.5 is a subnormal and needs no special case. The two codes of a byte move their magnitudes and signs together.
static __device__ __forceinline__ void smm_place_e2m1(uint32_t codes, uint32_t (&pairs)[4]) {
    constexpr uint32_t kMagnitudes = 0x03FF03FF;
    constexpr uint32_t kSignAndMagnitude = 0x81C081C0;
    const uint32_t bytes[2] = {smm_select_bits(kMagnitudes, smm_shift_left<2>(codes), smm_shift_left<8>(codes)),
                               smm_select_bits(kMagnitudes, codes >> 6, codes)};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        pairs[i] = (i % 2 == 0 ? smm_shift_left<4>(bytes[i / 2]) : bytes[i / 2]) & kSignAndMagnitude;
    }
}

/// As smm_place_e2m1(), but to f16, and so times 2^-14.
static __device__ __forceinline__ void smm_place_e2m1_in_f16(uint32_t codes, uint32_t (&pairs)[4]) {
    constexpr uint32_t kSigns = 0x80808080;
    constexpr uint32_t kSignAndMagnitude = 0x8E008E00;
    const uint32_t even = smm_select_bits(kSigns, smm_shift_left<4>(codes), codes << 1);
    const uint32_t odd = smm_select_bits(kSigns, codes, codes >> 3);
    pairs[0] = smm_shift_left<8>(even) & kSignAndMagnitude;
    pairs[1] = smm_shift_left<8>(odd) & kSignAndMagnitude;
    pairs[2] = even & kSignAndMagnitude;
    pairs[3] = odd & kSignAndMagnitude;
}

/// Placed across the lowest exponent bits of an f32, a code is its value over 2^126, subnormals included.
static __device__ __forceinline__ float smm_decode_e2m1_in(uint32_t word, int index) {
    const int32_t sign_extended = int32_t(word << (28 - 4 * index)) >> 6;
    return __uint_as_float(sign_extended & 0x81C00000U) * 0x1p126F;
}

/// With no shift, e2m1 comes out this many powers of two too large, at the top of e4m3's range.
constexpr uint32_t kE2m1Lift = 6;

/// The most that e2m1 can be shifted by: 0.5 is then e4m3's least normal number. Zeros take any shift.
constexpr uint32_t kMostE2m1Shift = 11;

/// Looks up eight codes in a table of eight bytes.
static __device__ __forceinline__ void smm_e2m1_to_e4m3(uint32_t codes, uint32_t shift, uint32_t &first,
                                                        uint32_t &second) {
    const uint32_t low = 0x6C686000 - shift * 0x08080800;
    const uint32_t high = 0x7C787470 - shift * 0x08080808;
    const uint32_t magnitudes = codes & 0x77777777;
    first = smm_prmt(low, high, magnitudes) | (smm_prmt(smm_shift_left<4>(codes), codes, 0x5140) & 0x80808080);
    second = smm_prmt(low, high, magnitudes >> 16) | (smm_prmt(smm_shift_left<4>(codes), codes, 0x7362) & 0x80808080);
}
