// Barriers and fences. Addresses are in the shared-memory window unless a comment says that they are in the cluster's.
#pragma once

#include <stdint.h>

static __device__ __forceinline__ void smm_mbarrier_init(uint32_t barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals) : "memory");
}

/// Follows smm_mbarrier_init(), before the barrier that publishes it to TMA and to other blocks.
static __device__ __forceinline__ void smm_fence_mbarrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

static __device__ __forceinline__ void smm_mbarrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}

/// `barrier` is a cluster address, from smm_mapa().
static __device__ __forceinline__ void smm_mbarrier_arrive_cluster(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" : : "r"(barrier) : "memory");
}

/// Arrives and makes the phase also wait for `bytes` of copies. Count whole TMA boxes, edge fill included, and those
/// that another block multicasts: a wrong total hangs or races.
static __device__ __forceinline__ void smm_mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(bytes) : "memory");
}

/// Waits for the end of the phase with this parity. On a fresh barrier parity 1 passes at once. kFromCluster is for
/// data that threads of other blocks wrote.
template <bool kFromCluster = false>
static __device__ __forceinline__ void smm_mbarrier_wait(uint32_t barrier, uint32_t parity) {
    static constexpr char kBlock[] = "cta";
    static constexpr char kCluster[] = "cluster";
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.acquire.%2.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n"
        "}"
        :
        : "r"(barrier), "r"(parity), "C"(kFromCluster ? +kCluster : +kBlock)
        : "memory");
}

/// A barrier for `threads` of the block, which may reach it by different instructions.
static __device__ __forceinline__ void smm_barrier_sync(uint32_t id, uint32_t threads) {
    asm volatile("barrier.sync %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

/// Counts towards such a barrier without waiting there.
static __device__ __forceinline__ void smm_barrier_arrive(uint32_t id, uint32_t threads) {
    asm volatile("barrier.arrive %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

/// A barrier for `threads` that all reach it by this one instruction.
static __device__ __forceinline__ void smm_bar_sync(uint32_t id, uint32_t threads) {
    asm volatile("bar.sync %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

/// The same, which also returns whether `condition` held in all of them.
static __device__ __forceinline__ bool smm_bar_all(uint32_t id, uint32_t threads, bool condition) {
    uint32_t all;
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\nbar.red.and.pred p, %1, %2, p;\nselp.b32 %0, 1, 0, p;\n}"
                 : "=r"(all)
                 : "r"(id), "r"(threads), "r"(int{condition})
                 : "memory");
    return all != 0;
}

/// Arrives at the barrier of all the cluster's threads that have not exited. By itself it publishes nothing.
static __device__ __forceinline__ void smm_cluster_arrive_relaxed() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

static __device__ __forceinline__ void smm_cluster_wait() {
    asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
}

/// Makes the stores to shared memory that this thread has made, or waited for, visible to TMA and wgmma.
static __device__ __forceinline__ void smm_fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
