// Operations across the lanes of a whole warp.
#pragma once

#include <stdint.h>

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

static __device__ __forceinline__ int smm_lane() {
    return static_cast<int>(threadIdx.x % 32);
}

/// Returns a value on which the lanes already agree, in a way that tells the compiler so.
template <typename T>
static __device__ __forceinline__ T smm_uniform(T value) {
    return __shfl_sync(kAllLanes, value, 0);
}

/// Combines the values of all lanes up to and including this one.
template <typename T, typename Combine>
static __device__ __forceinline__ T smm_warp_scan(T value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const T below = __shfl_up_sync(kAllLanes, value, distance);
        value = smm_lane() >= distance ? combine(below, value) : value;
    }
    return value;
}

static __device__ __forceinline__ uint32_t smm_warp_scan_sum(uint32_t value) {
    return smm_warp_scan(value, [](uint32_t a, uint32_t b) { return a + b; });
}

/// Hides where a value comes from, so that the compiler neither works it out anew in each turn of a loop nor ahead of
/// one.
template <typename T>
static __device__ __forceinline__ T smm_kept(T value) {
    return __shfl_sync(kAllLanes, value, smm_lane());
}
