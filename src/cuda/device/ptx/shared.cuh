// Shared memory by 32-bit address, in this block or another of its cluster.
#pragma once

#include <stdint.h>

static __device__ __forceinline__ uint32_t smm_shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

static __device__ __forceinline__ uint32_t smm_cluster_rank() {
    uint32_t rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

static __device__ __forceinline__ uint32_t smm_cluster_index() {
    uint32_t index;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}

static __device__ __forceinline__ uint32_t smm_cluster_count() {
    uint32_t count;
    asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
    return count;
}

/// The cluster address of the same place in the block of that rank.
static __device__ __forceinline__ uint32_t smm_mapa(uint32_t address, uint32_t rank) {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

/// Stores four floats in a block of the cluster, and counts their bytes at a barrier there. Both addresses are mapped.
static __device__ __forceinline__ void smm_send_f32x4(uint32_t address, float4 values, uint32_t barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 :
                 : "r"(address), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
                 : "memory");
}

/// Loads four matrices of 8 rows of 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8, and receives word
/// l % 4 of row l / 4 of each.
static __device__ __forceinline__ void smm_ldmatrix_x4(uint32_t address, uint32_t (&words)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
}

/// Transposes an 8x8 matrix of 16-bit values, of which lane l holds pair l % 4 of row l / 4.
static __device__ __forceinline__ uint32_t smm_transpose_8x8(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/// The same, but lane l receives element l / 4 of row 2 * (l % 4) and of the next.
static __device__ __forceinline__ void smm_ldmatrix_x4_transposed(uint32_t address, uint32_t (&words)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
}

/// Stores four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
static __device__ __forceinline__ void smm_stmatrix_x4_if(bool wanted, uint32_t address, const uint32_t (&pairs)[4]) {
    static constexpr char kPlain[] = "";
    static constexpr char kTrans[] = ".trans";
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %6, 0;\n"
        "@p stmatrix.sync.aligned.m8n8.x4%5.shared.b16 [%0], {%1, %2, %3, %4};\n}"
        :
        : "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]),
          "C"(kTransposed ? +kTrans : +kPlain), "r"(int{wanted})
        : "memory");
}

static __device__ __forceinline__ void smm_store_shared_half_if(bool wanted, uint32_t address, uint32_t low_half) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.shared.b16 [%0], %1;\n}"
                 :
                 : "r"(address), "h"(static_cast<uint16_t>(low_half)), "r"(int{wanted})
                 : "memory");
}

/// Starts copying the first `bytes` (0 to 4) of an aligned word from global memory, and zeros the rest.
static __device__ __forceinline__ void smm_cp_async_word(uint32_t target, const void *source, uint32_t bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" : : "r"(target), "l"(source), "r"(bytes) : "memory");
}

static __device__ __forceinline__ void smm_cp_async_word_if(bool wanted, uint32_t target, const void *source) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p cp.async.ca.shared.global [%0], [%1], 4;\n}"
                 :
                 : "r"(target), "l"(source), "r"(int{wanted})
                 : "memory");
}

/// Starts copying 16 aligned bytes, past L1. If `zeros`, it writes those and reads nothing.
static __device__ __forceinline__ void smm_cp_async_vector(uint32_t target, uint64_t source, bool zeros) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, p;\n}"
                 :
                 : "r"(target), "l"(source), "r"(int{zeros})
                 : "memory");
}

static __device__ __forceinline__ void smm_cp_async_wait_all() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Keeps the barrier's phase from ending until this thread's cp.async copies so far have landed. It is not one of the
/// counted arrivals, and must come before the last of them.
static __device__ __forceinline__ void smm_cp_async_hold_mbarrier([[maybe_unused]] uint32_t barrier) {
#ifdef SMM_FOR_SYNCCHECK
    smm_cp_async_wait_all();  // Under synccheck the instruction below never lets the phase end.
#else
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" : : "r"(barrier) : "memory");
#endif
}

/// One of the barrier's counted arrivals, made once this thread's cp.async copies so far have landed.
static __device__ __forceinline__ void smm_cp_async_arrive(uint32_t barrier) {
#ifdef SMM_FOR_SYNCCHECK
    smm_cp_async_wait_all();
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
#else
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(barrier) : "memory");
#endif
}

static __device__ __forceinline__ void smm_prefetch_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

static __device__ __forceinline__ void smm_prefetch_l2_if(bool wanted, const void *address) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p prefetch.global.L2 [%0];\n}"
                 :
                 : "l"(address), "r"(int{wanted}));
}

/// A store that the compiler cannot turn into a branch, which would keep the loads before it from overlapping.
static __device__ __forceinline__ void smm_store_global_if(bool wanted, void *target, uint4 words) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.global.v4.b32 [%0], {%1, %2, %3, %4};\n}"
                 :
                 : "l"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(int{wanted}));
}

static __device__ __forceinline__ void smm_store_global_if(bool wanted, void *target, uint2 words) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\n@p st.global.v2.b32 [%0], {%1, %2};\n}"
                 :
                 : "l"(target), "r"(words.x), "r"(words.y), "r"(int{wanted}));
}

static __device__ __forceinline__ void smm_store_global_if(bool wanted, void *target, uint16_t half) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.global.b16 [%0], %1;\n}"
                 :
                 : "l"(target), "h"(half), "r"(int{wanted}));
}

/// Widens a Value into `word`, or leaves that alone. Nothing waits for the load until `word` is used.
template <typename Value>
static __device__ __forceinline__ void smm_load_global_if(bool wanted, const void *source, uint32_t &word) {
#define SMM_LOAD_IF(type)                                                                      \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.global." type " %0, [%1];\n}" \
                 : "+r"(word)                                                                  \
                 : "l"(source), "r"(int{wanted})                                               \
                 : "memory")
    if constexpr (sizeof(Value) == 4) {
        SMM_LOAD_IF("b32");
    } else if constexpr (sizeof(Value) == 2) {
        SMM_LOAD_IF("u16");
    } else {
        SMM_LOAD_IF("s8");
    }
#undef SMM_LOAD_IF
}
