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

static __device__ __forceinline__ float4 smm_ld_cluster_f32x4(uint32_t address) {
    float4 v;
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "r"(address)
                 : "memory");
    return v;
}

/// Stores four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
static __device__ __forceinline__ void smm_stmatrix_x4(uint32_t address, const uint32_t (&pairs)[4]) {
    static constexpr char kPlain[] = "";
    static constexpr char kTrans[] = ".trans";
    asm volatile("stmatrix.sync.aligned.m8n8.x4%5.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]),
                   "C"(kTransposed ? +kTrans : +kPlain)
                 : "memory");
}

/// Starts copying the first `bytes` (0 to 4) of an aligned word from global memory, and zeros the rest.
static __device__ __forceinline__ void smm_cp_async_word(uint32_t target, const void *source, uint32_t bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" : : "r"(target), "l"(source), "r"(bytes) : "memory");
}

/// Makes one of the barrier's counted arrivals when this thread's cp.async copies so far have landed.
static __device__ __forceinline__ void smm_cp_async_mbarrier_arrive(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(barrier) : "memory");
}

static __device__ __forceinline__ void smm_cp_async_wait_all() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

static __device__ __forceinline__ void smm_prefetch_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}
