// The loops that the sweeps share: over tasks, and over a task's rows.
//
// A sweep usually stands between two kernels that wait for it, so all that needs no data comes before its own wait:
// addresses, and a prefetch into L2 of what it will read first.
#pragma once

#include "cuda/convert/device/chunk.cuh"
#include "cuda/convert/device/sweep.h"
#include "cuda/device/ptx/shared.cuh"
#include "cuda/device/warp.cuh"

struct smm_task {
    uint32_t group;
    uint32_t span;
    uint32_t row;  ///< The first.
};

SMM_DEVICE smm_task smm_task_at(const smm_sweep &sweep, uint32_t index) {
    const uint32_t line = smm_divide(index, sweep.spans);
    const uint32_t row = smm_divide(line, sweep.groups);
    return {line - row * sweep.groups.value, index - line * sweep.spans.value, row};
}

/// Calls `work(index)`, which must wait for earlier kernels, for each of this warp's tasks.
template <class Work>
SMM_DEVICE void smm_for_each_task(uint32_t tasks, Work work) {
    smm_grid_launch_dependents();
    const uint32_t warps = blockDim.x / 32;
#pragma unroll 1
    for (uint32_t index = blockIdx.x * warps + smm_uniform(threadIdx.x / 32); index < tasks;
         index += gridDim.x * warps) {
        work(index);
    }
}

/// Calls `work(sweep, index)` likewise.
template <class Work>
SMM_DEVICE void smm_for_each_task(const smm_sweep_pair &pair, Work work) {
    smm_for_each_task(pair.tasks, [&](uint32_t index) {
        const uint32_t turn = index / SMM_SWEEP_TURN;
        const uint32_t second_turns = __umulhi(turn, pair.second_fraction);
        const bool is_second = __umulhi(turn + 1, pair.second_fraction) != second_turns;
        const smm_sweep &sweep = pair.of[is_second];
        index = (is_second ? second_turns : turn - second_turns) * SMM_SWEEP_TURN + index % SMM_SWEEP_TURN;
        if (index < sweep.tasks) {
            work(sweep, index);
        }
    });
}

SMM_DEVICE char *smm_row_address(const smm_sweep_side &side, uint32_t group, uint32_t row) {
    return side.data + (group * side.group + row * side.row);
}

/// Keeps the work on an address from being put off until after the wait.
template <class T>
SMM_DEVICE T *smm_settled(T *address) {
    asm volatile("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

/// Prefetches a value that all of a group's tasks read. One task does, as L2 takes a nanosecond for each such request.
SMM_DEVICE void smm_prefetch_for_group(const smm_task &task, const void *address) {
    if (task.row == 0 && task.span == 0) {
        smm_prefetch_l2(address);
    }
}

/// Waits for earlier kernels, and returns the count of the task's group, not yet clamped: other loads may overlap it.
SMM_DEVICE int32_t smm_wait_for_count(const smm_sweep &sweep, const smm_task &task) {
    if (sweep.mask == nullptr) {
        smm_grid_dependency_wait();
        return sweep.rows;
    }
    const int32_t *count = sweep.mask + task.group;
    smm_prefetch_for_group(task, count);
    smm_grid_dependency_wait();
    return __ldca(count);
}

/// Waits for earlier kernels, and returns the rows that the task's group has. The whole warp calls it.
SMM_DEVICE uint32_t smm_wait_for_rows(const smm_sweep &sweep, const smm_task &task) {
    const int32_t count = smm_wait_for_count(sweep, task);
    return sweep.mask ? smm_uniform(smm_clamp_count(count, sweep.rows)) : sweep.rows;
}

/// Where a thread reads and writes in its task's current row.
struct smm_cursor {
    const char *source;
    char *target;
    uint32_t row;
    uint32_t rows;  ///< Of the group.

    __device__ __forceinline__ bool exists() const {
        return row < rows;
    }

    __device__ __forceinline__ bool has_next(const smm_sweep &sweep) const {
        return row + sweep.row_step < rows;
    }

    __device__ __forceinline__ void advance(const smm_sweep &sweep) {
        row += sweep.row_step;
        source += sweep.source.step;
        target += sweep.target.step;
    }
};

/// Calls `prefetch(source)` on the first row, then waits for earlier kernels. Offsets are the thread's, in bytes.
template <class Prefetch>
SMM_DEVICE smm_cursor smm_start_task(const smm_sweep &sweep, const smm_task &task, int64_t source_offset,
                                     int64_t target_offset, Prefetch prefetch) {
    const char *source = smm_row_address(sweep.source, task.group, task.row) + source_offset;
    prefetch(source);
    char *target = smm_settled(smm_row_address(sweep.target, task.group, task.row) + target_offset);
    return {source, target, task.row, smm_wait_for_rows(sweep, task)};
}

/// Reads a chunk's first `elements` unit by unit, all in flight at once, and zeros the other units.
template <int Bits, int Elements>
SMM_DEVICE void smm_load_units(const char *address, int64_t stride_bytes, int32_t elements,
                               smm_chunk<Bits, Elements> &chunk) {
    using unit = typename smm_chunk<Bits, Elements>::unit;
    chunk = {};
#pragma unroll
    for (int i = 0; i < chunk.units; i++, address += stride_bytes) {
        const uint32_t value = i * chunk.per_unit < elements ? __ldca(reinterpret_cast<const unit *>(address)) : 0;
        smm_add_field<chunk.unit_bits>(chunk.words, i, value);
    }
}

/// Reads chunks at any address, a warp's worth apart, as the aligned vectors around them. Only the first `elements`
/// from `address` on are of use, and the rest hold anything. The whole warp calls it.
template <int Bits, int Elements, int Count>
SMM_DEVICE void smm_load_unaligned(const smm_sweep &sweep, const char *address, int32_t elements,
                                   smm_chunk<Bits, Elements> (&chunks)[Count]) {
    using chunk = smm_chunk<Bits, Elements>;
    constexpr int stride_bytes = 32 * chunk::bytes;
    const uint32_t offset = reinterpret_cast<uintptr_t>(address) % 16;
    const char *first = address - offset;
    const bool nears_an_end =
        first < sweep.source.data || first + ((Count - 1) * stride_bytes + chunk::bytes + 16) > sweep.source_end;
    if (__builtin_expect(__any_sync(smm_all_lanes, nears_an_end && elements > 0), false)) {
#pragma unroll
        for (int c = 0; c < Count; c++) {
            smm_load_units(address + c * stride_bytes, Bits / 8, elements - c * 32 * Elements, chunks[c]);
        }
        return;
    }
    uint32_t windows[Count][chunk::word_count + 4] = {};
#pragma unroll
    for (int c = 0; c < Count; c++) {
        if (elements > c * 32 * Elements) {
            smm_load_vectors(first + c * stride_bytes, windows[c]);
        }
    }
#pragma unroll
    for (int c = 0; c < Count; c++) {
        smm_shift_window(windows[c], offset, chunks[c].words);
    }
}
