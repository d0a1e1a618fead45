// Conversions and arithmetic on pairs of 16-bit values. The first of a pair is in the low half.
#pragma once

#include <stdint.h>
#include <string.h>

template <class To, class From>
static __device__ __forceinline__ To smm_bit_cast(const From &from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/// Unlike a shift, this costs nothing: a conversion can read either half of a register.
static __device__ __forceinline__ uint16_t smm_half_of(uint32_t word, int half) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    return halves[half];
}

static __device__ __forceinline__ uint32_t smm_cvt_bf16x2(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

static __device__ __forceinline__ uint32_t smm_cvt_f16x2(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

/// Widens the low half of `pair`.
static __device__ __forceinline__ float smm_cvt_f32_f16(uint32_t pair) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(pair)));
    return value;
}

/// One half of `pair`, twice. An instruction on pairs does this to its operand for nothing.
static __device__ __forceinline__ uint32_t smm_repeat_half(uint32_t pair, int half) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
    return pair;
}

static __device__ __forceinline__ uint32_t smm_fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

static __device__ __forceinline__ uint32_t smm_fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

/// Widens the two low bytes of `codes`.
static __device__ __forceinline__ uint32_t smm_cvt_f16x2_e4m3x2(uint32_t codes) {
    uint32_t pair;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(codes)));
#else
    // Moved into f16's fields, a code is its value over 256. Only NaN's magnitude carries into the top exponent bit.
    constexpr uint32_t kTwoTo8 = 0x5C005C00;
    const uint32_t spread = __byte_perm(codes, 0, 0x1404);
    const uint32_t magnitude = spread >> 1 & 0x3F803F80;
    pair = (spread & 0x80008000) | magnitude | ((magnitude + 0x00800080) & 0x40004000);
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(kTwoTo8));
#endif
    return pair;
}

/// Keeps subnormals, which the decoders rely on.
static __device__ __forceinline__ uint32_t smm_mul_bf16x2(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 900
    uint32_t product;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
#else
    constexpr uint32_t kNegativeZeros = 0x80008000;
    return smm_fma_bf16x2(a, b, kNegativeZeros);
#endif
}

/// Rounds two pairs of f16. It needs sm_89.
static __device__ __forceinline__ uint32_t smm_cvt_e4m3x4_f16x4(uint32_t first, uint32_t second) {
    uint32_t codes;
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2;"
        "mov.b32 %0, {low, high};}"
        : "=r"(codes)
        : "r"(first), "r"(second));
    return codes;
}

/// As __byte_perm(), but bit 3 of a selector fills the byte with its top bit, and so need not be cleared first.
static __device__ __forceinline__ uint32_t smm_prmt(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

static __device__ __forceinline__ uint32_t smm_mul_f16x2(uint32_t a, uint32_t b) {
    uint32_t product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

/// The pair of the values' top halves, which loses nothing if they fit in bf16.
static __device__ __forceinline__ uint32_t smm_cut_to_bf16x2(float first, float second) {
    return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}

/// The bits of `chosen` where `mask` is set, and those of `other` elsewhere. Written in C it becomes two instructions.
static __device__ __forceinline__ uint32_t smm_select_bits(uint32_t mask, uint32_t chosen, uint32_t other) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(bits) : "r"(mask), "r"(chosen), "r"(other));
    return bits;
}
