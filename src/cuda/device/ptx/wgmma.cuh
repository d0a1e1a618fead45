// Warpgroup matrix multiplication. All four warps make each call, with equal descriptors.
//
// With w the warp, g = lane / 4 and q = lane % 4, accumulator i is row 16w + g + 8 * (i / 2 % 2) and column
// 8 * (i / 4) + 2q + i % 2. Each instruction takes 32 bytes of K.
#pragma once

#include <stdint.h>

#include "scalemm.h"

/// The element types of an instruction, spelled for PTX. kMnMajor says that the right operand's K is not contiguous.
template <smm_type kLeft, smm_type kRight, bool kMnMajor = false>
struct WgmmaForm;

#define SMM_WGMMA_FORM(left, right, mn_major, types, shared_tail, register_tail) \
    template <>                                                                  \
    struct WgmmaForm<SMM_TYPE_##left, SMM_TYPE_##right, mn_major> {              \
        static constexpr char kTypes[] = types;                                  \
        static constexpr char kSharedTail[] = shared_tail;                       \
        static constexpr char kRegisterTail[] = register_tail;                   \
    };
SMM_WGMMA_FORM(E4M3, E4M3, false, "k32.f32.e4m3.e4m3", "", "")
SMM_WGMMA_FORM(E4M3, E5M2, false, "k32.f32.e4m3.e5m2", "", "")
SMM_WGMMA_FORM(E5M2, E4M3, false, "k32.f32.e5m2.e4m3", "", "")
SMM_WGMMA_FORM(E5M2, E5M2, false, "k32.f32.e5m2.e5m2", "", "")
SMM_WGMMA_FORM(F16, F16, false, "k16.f32.f16.f16", ", 0, 0", ", 0")
SMM_WGMMA_FORM(F16, F16, true, "k16.f32.f16.f16", ", 0, 1", ", 1")
SMM_WGMMA_FORM(BF16, BF16, false, "k16.f32.bf16.bf16", ", 0, 0", ", 0")
SMM_WGMMA_FORM(BF16, BF16, true, "k16.f32.bf16.bf16", ", 0, 1", ", 1")
SMM_WGMMA_FORM(F32, F32, false, "k8.f32.tf32.tf32", "", "")
SMM_WGMMA_FORM(I8, I8, false, "k32.s32.s8.s8", "", "")
#undef SMM_WGMMA_FORM

/// The instructions of 64 x kWidth. The build writes one specialisation for each width from wgmma_width.cuh.in.
template <int kWidth>
struct Wgmma;

#include "wgmma_widths.cuh"

/// The matrix descriptor of a tile whose 128-byte rows are swizzled. `leading_bytes` is the distance to the next 64
/// columns of an MN-major tile; a K-major one ignores it. Adding n moves it on by 16n bytes.
static __device__ __forceinline__ uint64_t smm_wgmma_descriptor(uint32_t address, uint32_t leading_bytes) {
    constexpr uint64_t kSwizzle128AndEightRows = 0x4000004000000000;
    return kSwizzle128AndEightRows | (address & 0x3FFFF) >> 4 | leading_bytes >> 4 << 16;
}

/// Comes before the first wgmma that uses registers which other instructions have touched.
static __device__ __forceinline__ void smm_wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

static __device__ __forceinline__ void smm_wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until no more than the newest kPending groups are running.
template <int kPending>
static __device__ __forceinline__ void smm_wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of these accumulators across a neighbouring fence or wait.
template <int kCount>
static __device__ __forceinline__ void smm_pin_registers(float *values) {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
        asm volatile("" : "+f"(values[i]) : : "memory");
    }
}

template <int kCount>
static __device__ __forceinline__ void smm_pin_registers(int32_t *values) {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
        asm volatile("" : "+r"(values[i]) : : "memory");
    }
}

/// Keeps the compiler from finishing these left operands between their wgmmas, which would stall those.
template <int kCount>
static __device__ __forceinline__ void smm_pin_fragments(uint32_t (&fragments)[kCount][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; i++) {
        asm volatile("" : "+r"(fragments[i / 4][i % 4]) : : "memory");
    }
}

/// Gives up registers, for smm_setmaxnreg_inc() in the block's other warpgroups.
template <int kRegisters>
static __device__ __forceinline__ void smm_setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

/// Blocks until the block's pool has the registers, so asking for too many hangs.
template <int kRegisters>
static __device__ __forceinline__ void smm_setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}
