// The PTX of the portable kernels. All of it exists from sm_80 on.
//
// In a fragment, lane l has g = l / 4 and q = l % 4. Of the 16 x 8 sums it holds rows g and g + 8, columns 2q and 2q
// + 1.
#pragma once

#include <stdint.h>

#include "cuda/device/decode/fp8.cuh"
#include "cuda/device/ptx/shared.cuh"
#include "scalemm.h"

/// If `wanted`, starts copying the first `bytes` of an aligned 16, and zeros the rest. L2 fetches the bytes round them,
/// which later steps will ask for.
static __device__ __forceinline__ void smm_cp_async_chunk(uint32_t target, const void *source, uint32_t bytes,
                                                          bool wanted) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;}"
                 :
                 : "r"(target), "l"(source), "r"(bytes), "r"(static_cast<uint32_t>(wanted))
                 : "memory");
}

/// The same for a chunk that `exists` as a whole or not at all, which takes fewer instructions.
static __device__ __forceinline__ void smm_cp_async_chunk_or_zeros(uint32_t target, const void *source, bool exists,
                                                                   bool wanted) {
    asm volatile(
        "{.reg .pred p, absent; setp.eq.u32 absent, %2, 0; setp.ne.u32 p, %3, 0;"
        "@p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, absent;}"
        :
        : "r"(target), "l"(source), "r"(static_cast<uint32_t>(exists)), "r"(static_cast<uint32_t>(wanted))
        : "memory");
}

/// The same for an aligned word. A predicate, unlike a branch, lets the compiler mix the copy with other work.
static __device__ __forceinline__ void smm_cp_async_word_if(uint32_t target, const void *source, uint32_t bytes,
                                                            bool wanted) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], 4, %2;}"
                 :
                 : "r"(target), "l"(source), "r"(bytes), "r"(static_cast<uint32_t>(wanted))
                 : "memory");
}

/// The compiler would set a plain zero again after each branch that leads to its use.
static __device__ __forceinline__ float smm_fresh_zero() {
    float zero;
    asm volatile("mov.f32 %0, 0f00000000;" : "=f"(zero));
    return zero;
}

/// base + index * stride. Written in C, the product is hoisted out of the loop and takes two registers for each row.
/// Written as mad.wide, it is split into three instructions.
static __device__ __forceinline__ const char *smm_mad_wide(uint32_t index, uint32_t stride, const char *base) {
    asm("{.reg .u32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high;"
        "mov.b64 %0, {low, high};}"
        : "+l"(base)
        : "r"(index), "r"(stride));
    return base;
}

static __device__ __forceinline__ void smm_cp_async_commit_group() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until no more than the thread's newest kPending groups are under way.
template <int kPending>
static __device__ __forceinline__ void smm_cp_async_wait_group() {
    asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

/// Adds a 16 x 8 product to `sums`, over 16 of K, or over 8 for SMM_TYPE_F32, whose values must fit in tf32.
/// `wide` holds rows g, g + 8, g, g + 8, first from the lower half of K; `narrow` holds row g from each half.
template <smm_type kType>
static __device__ __forceinline__ void smm_mma(float (&sums)[4], const uint32_t (&wide)[4],
                                               const uint32_t (&narrow)[2]) {
    static constexpr char kF16[] = "m16n8k16.row.col.f32.f16.f16.f32";
    static constexpr char kBf16[] = "m16n8k16.row.col.f32.bf16.bf16.f32";
    static constexpr char kTf32[] = "m16n8k8.row.col.f32.tf32.tf32.f32";
    asm("mma.sync.aligned.%10 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(wide[0]), "r"(wide[1]), "r"(wide[2]), "r"(wide[3]), "r"(narrow[0]), "r"(narrow[1]),
          "C"(kType == SMM_TYPE_F16    ? +kF16
              : kType == SMM_TYPE_BF16 ? +kBf16
                                       : +kTf32));
}

/// The same over 32 of K, for i8. Each register has four elements where it had two.
static __device__ __forceinline__ void smm_mma_i8(int32_t (&sums)[4], const uint32_t (&wide)[4], uint32_t lower,
                                                  uint32_t upper) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(wide[0]), "r"(wide[1]), "r"(wide[2]), "r"(wide[3]), "r"(lower), "r"(upper));
}
