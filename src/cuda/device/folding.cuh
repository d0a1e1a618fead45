// The arithmetic of folding e8m0 scales into e4m3 values, for A's pre-pass and for B in the main loop.
#pragma once

#include <cuda_fp16.h>

#include "cuda/device/ptx/convert.cuh"

/// With no shift, e2m1 comes out this many powers of two too large, at the top of e4m3's range.
constexpr uint32_t kE2m1Lift = 6;

/// The most that e2m1 can be shifted by: 0.5 is then e4m3's least normal number. Zeros take any shift.
constexpr uint32_t kMostE2m1Shift = 11;

/// Only subnormal results are rounded, by up to 2^-10. That is allowed in a block whose largest is 2^13 times as much.
constexpr float kLeastRoundedE4m3Block = 8;

/// Looks up eight codes in a table of eight bytes.
static __device__ __forceinline__ void smm_e2m1_to_e4m3(uint32_t codes, uint32_t shift, uint32_t &first,
                                                        uint32_t &second) {
    const uint32_t low = 0x6C686000 - shift * 0x08080800;
    const uint32_t high = 0x7C787470 - shift * 0x08080808;
    const uint32_t magnitudes = codes & 0x77777777;
    first = smm_prmt(low, high, magnitudes) | (smm_prmt(codes << 4, codes, 0x5140) & 0x80808080);
    second = smm_prmt(low, high, magnitudes >> 16) | (smm_prmt(codes << 4, codes, 0x7362) & 0x80808080);
}

/// Shifts four codes down. Returns the larger magnitudes of two pairs of results before they are rounded, or NaN.
static __device__ __forceinline__ __half2 smm_shift_e4m3(uint32_t &codes, uint32_t shift) {
    // f16 holds every product that does not round to zero in e4m3 anyway.
    const __half2 factor = __float2half2_rn(__uint_as_float((127 - min(shift, 24U)) << 23));
    __half2 values[2];
    uint32_t pairs[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        pairs[i] = smm_cvt_f16x2_e4m3x2(codes >> 16 * i);
        memcpy(&values[i], &pairs[i], sizeof pairs[i]);
        values[i] = __hmul2_rn(values[i], factor);
        memcpy(&pairs[i], &values[i], sizeof pairs[i]);
    }
    codes = smm_cvt_e4m3x4_f16x4(pairs[0], pairs[1]);
    return __hmax2_nan(__habs2(values[0]), __habs2(values[1]));
}
