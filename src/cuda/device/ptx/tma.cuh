// The bulk tensor copy engine. One thread issues each copy. Coordinates are innermost first.
#pragma once

#include <stdint.h>

constexpr uint64_t kEvictNormal = 0x1000000000000000;
constexpr uint64_t kEvictFirst = 0x12F0000000000000;

/// True in one lane of the warp, in a way that lets the compiler keep what follows in uniform registers.
static __device__ __forceinline__ bool smm_elect_one() {
    uint32_t elected;
    asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
    return elected != 0;
}

static __device__ __forceinline__ void smm_prefetch_tensormap(const void *map) {
    asm volatile("prefetch.tensormap [%0];" : : "l"(map));
}

/// Points a map in shared memory at packed rows of `row_bytes` each. One thread calls it.
static __device__ __forceinline__ void smm_tensormap_replace_rows(uint32_t map, const void *data, uint32_t row_bytes) {
    asm volatile(
        "tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;\n"
        "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 0, %2;\n"
        "tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %3;"
        :
        : "r"(map), "l"(data), "r"(row_bytes), "l"(uint64_t{row_bytes})
        : "memory");
}

/// Copies a map from shared to global memory, for use after smm_tensormap_acquire(). A whole warp calls it.
static __device__ __forceinline__ void smm_tensormap_publish(void *target, uint32_t map) {
    asm volatile(
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
        :
        : "l"(__cvta_generic_to_global(target)), "r"(map)
        : "memory");
}

static __device__ __forceinline__ void smm_tensormap_acquire(const void *map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" : : "l"(map) : "memory");
}

static __device__ __forceinline__ void smm_tma_load_3d(uint32_t target, const void *map, uint32_t barrier, int x, int y,
                                                       int z, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5}], [%2], %6;"
        :
        : "r"(target), "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z), "l"(policy)
        : "memory");
}

/// Writes to the same place, and signals the same barrier, in each block of `ranks`, a bit mask.
static __device__ __forceinline__ void smm_tma_multicast_3d(uint32_t target, const void *map, uint32_t barrier, int x,
                                                            int y, int z, uint16_t ranks) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4, %5}], [%2], %6;"
        :
        : "r"(target), "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(ranks)
        : "memory");
}

/// Loads the box at (0, x, y, z), if kMulticast for both blocks of a pair.
template <bool kMulticast>
static __device__ __forceinline__ void smm_tma_load_4d(uint32_t target, const void *map, uint32_t barrier, int x, int y,
                                                       int z) {
    static constexpr char kNothing[] = "";
    static constexpr char kOption[] = ".multicast::cluster";
    static constexpr char kRanks[] = ", 3";
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes%6"
        " [%0], [%1, {0, %3, %4, %5}], [%2]%7;"
        :
        : "r"(target), "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z), "C"(kMulticast ? +kOption : +kNothing),
          "C"(kMulticast ? +kRanks : +kNothing)
        : "memory");
}

/// Loads the box at (0, x, y, z), for this block alone.
static __device__ __forceinline__ void smm_tma_load_4d(uint32_t target, const void *map, uint32_t barrier, int x, int y,
                                                       int z, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {0, %3, %4, %5}], [%2], %6;"
        :
        : "r"(target), "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z), "l"(policy)
        : "memory");
}

/// Loads the box at (x, 0, 0, y, z).
static __device__ __forceinline__ void smm_tma_load_5d(uint32_t target, const void *map, uint32_t barrier, int x, int y,
                                                       int z, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, 0, 0, %4, %5}], [%2], %6;"
        :
        : "r"(target), "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z), "l"(policy)
        : "memory");
}

static __device__ __forceinline__ void smm_tma_prefetch_3d(const void *map, int x, int y, int z) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" : : "l"(map), "r"(x), "r"(y), "r"(z));
}

/// Prefetches the box that smm_tma_load_4d() would load.
static __device__ __forceinline__ void smm_tma_prefetch_4d(const void *map, int x, int y, int z) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, %1, %2, %3}];"
                 :
                 : "l"(map), "r"(x), "r"(y), "r"(z));
}

/// Prefetches the box that smm_tma_load_5d() would load.
static __device__ __forceinline__ void smm_tma_prefetch_5d(const void *map, int x, int y, int z) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, 0, 0, %2, %3}];"
                 :
                 : "l"(map), "r"(x), "r"(y), "r"(z));
}

/// Copies bytes without a map. Both addresses and the size are multiples of 16.
static __device__ __forceinline__ void smm_bulk_load(uint32_t target, const void *source, uint32_t bytes,
                                                     uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(target), "l"(source), "r"(bytes), "r"(barrier)
                 : "memory");
}

static __device__ __forceinline__ void smm_bulk_prefetch(const void *source, uint32_t bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(source), "r"(bytes));
}

static __device__ __forceinline__ void smm_tma_store_3d(const void *map, uint32_t source, int x, int y, int z) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
                 :
                 : "l"(map), "r"(source), "r"(x), "r"(y), "r"(z)
                 : "memory");
}

static __device__ __forceinline__ void smm_tma_store_commit() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Waits until this thread's stores have read their sources: before those are written again, or the block exits.
static __device__ __forceinline__ void smm_tma_store_wait_read() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
