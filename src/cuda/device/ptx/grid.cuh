// Dependent launch: the ordering between one kernel and the next. Before sm_90 launches do not overlap.
#pragma once

/// Blocks until all earlier kernels of the stream have finished and their writes are visible.
static __device__ __forceinline__ void smm_grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel start its set-up, once every block has called this or exited.
static __device__ __forceinline__ void smm_grid_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
