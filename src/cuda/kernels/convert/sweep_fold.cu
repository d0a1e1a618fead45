// SMM_PREPASS_FOLD (cuda/prepass.h) of SMM_SOURCE_TYPE.
//
// A few warps share a row and hold a span of it each, in registers, while they agree on its reference through shared
// memory. What does not fit there is read twice. A block may take several rows of a group at once.
// With SMM_IS_ALIGNED it assumes (checked by the host) that K is in whole chunks, each of them one aligned vector.
#include "cuda/kernels/convert/fold.cuh"
#include "cuda/kernels/convert/scales.cuh"
#include "cuda/kernels/convert/sweep.cuh"

constexpr int bits = SMM_SOURCE_TYPE == SMM_TYPE_E2M1 ? 4 : 8;
constexpr int chunk_stride = 32 * SMM_FOLD_CHUNK;
constexpr int chunks = SMM_FOLD_SPAN / chunk_stride;
constexpr int32_t nan_code = 0xFF;
constexpr int32_t of_zeros = -1;
constexpr int32_t most_exponent = 60;

/// A thread's chunks of a span.
struct share {
    smm_chunk<bits, SMM_FOLD_CHUNK> codes[chunks];
    int32_t scales[chunks];  ///< Codes, or `of_zeros` for a chunk that any scale but NaN serves.
};

/// Where a thread's share lies.
struct share_source {
    const char *codes;
    const uint8_t *scales;
    int32_t elements_left;  ///< Not above 0 in a row that does not exist, or belongs to no group.
};

SMM_DEVICE int64_t source_bytes(const smm_sweep &sweep, int32_t elements) {
    return elements / (8 / bits) * (SMM_IS_ALIGNED ? 1 : sweep.k_stride);
}

SMM_DEVICE const uint8_t *find_scales(const smm_sweep &sweep, uint32_t group, int64_t scale_row, uint32_t k) {
    const smm_sweep_scales &scales = sweep.fold.scales;
    return scales.codes + (group * scales.group + smm_scale_row(scales.map, scale_row) +
                           smm_scale_column(scales.map, k >> scales.block_shift));
}

SMM_DEVICE void find_per_group_scales(const smm_sweep &sweep, uint32_t row, uint32_t k, share_source &source) {
    const smm_group_search search = smm_pass_groups(sweep.fold.offsets, sweep.fold.offset_groups, row);
    const bool has_group = search.next > 0 && search.next <= sweep.fold.offset_groups;
    source.scales = find_scales(sweep, 0, smm_padded_group_row(search.start, search.next - 1) + row - search.start, k);
    source.elements_left = has_group ? source.elements_left : 0;
}

/// Moves by a whole number of spans, either way.
SMM_DEVICE void move_along_k(const smm_sweep &sweep, int32_t elements, share_source &source) {
    source.codes += source_bytes(sweep, elements);
    source.scales += elements / chunk_stride * sweep.fold.scales.piece;
    source.elements_left -= elements;
}

/// Calls `visit(c, chunk_source)` for each chunk that has elements.
template <class Visit>
SMM_DEVICE void for_each_chunk(const smm_sweep &sweep, share_source source, Visit visit) {
#pragma unroll
    for (int c = 0; c < chunks; c++, move_along_k(sweep, chunk_stride, source)) {
        if (source.elements_left > 0) {
            visit(c, source);
        }
    }
}

/// Returns the largest of the scales that count.
SMM_DEVICE int32_t load_share(const smm_sweep &sweep, const share_source &source, share &held) {
    held = {};
    for_each_chunk(sweep, source, [&](int c, const share_source &chunk) {
        if (SMM_IS_ALIGNED) {
            smm_load_vectors(chunk.codes, held.codes[c].words);
        } else {
            smm_load_units(chunk.codes, smm_opaque(sweep.k_stride), chunk.elements_left, held.codes[c]);
            smm_zero_tail(held.codes[c], min(chunk.elements_left, SMM_FOLD_CHUNK));
        }
        held.scales[c] = __ldca(chunk.scales);
    });
    int32_t largest = of_zeros;
#pragma unroll
    for (int c = 0; c < chunks; c++) {
        uint32_t all = 0;
#pragma unroll
        for (const uint32_t word : held.codes[c].words) {
            all |= word;
        }
        const bool counts = (all & (bits == 4 ? 0x77777777 : 0x7F7F7F7F)) != 0 || held.scales[c] == nan_code;
        held.scales[c] = counts ? held.scales[c] : of_zeros;
        largest = max(largest, held.scales[c]);
    }
    return largest;
}

SMM_DEVICE uint32_t shift_of(int32_t scale, int32_t reference) {
    return scale == of_zeros ? 0 : reference - scale;
}

/// Returns whether folding was allowed. It uses up `held`.
SMM_DEVICE bool store_share(const smm_sweep &sweep, share &held, int32_t reference, char *target, int32_t bytes_left) {
    smm_folded result;
    bool is_allowed = true;
#pragma unroll
    for (int c = 0; c < chunks; c++) {
        is_allowed &=
            smm_fold_quickly(held.codes[c], shift_of(held.scales[c], reference), result) | (held.scales[c] == of_zeros);
        if (c * chunk_stride < bytes_left) {
            smm_store_vectors(target + c * chunk_stride, result.words);
        }
    }
    if (__builtin_expect(__all_sync(smm_all_lanes, is_allowed), true)) {
        return true;
    }
    const bool has_long_blocks = 1U << sweep.fold.scales.block_shift > SMM_FOLD_CHUNK;
    is_allowed = true;
#pragma unroll 1
    for (int done = 0; done < SMM_FOLD_SPAN; done += chunk_stride) {
        is_allowed &= smm_fold_with_care(held.codes[0], shift_of(held.scales[0], reference), has_long_blocks, result);
        if (done < bytes_left) {
            smm_store_vectors(target + done, result.words);
        }
#pragma unroll
        for (int c = 1; c < chunks; c++) {
            held.codes[c - 1] = held.codes[c];
            held.scales[c - 1] = held.scales[c];
        }
    }
    return is_allowed;
}

SMM_DEVICE float row_scale(int32_t reference) {
    const int32_t exponent = reference == of_zeros ? 0 : reference - 127 - (bits == 4 ? smm_e2m1_lift : 0);
    return __uint_as_float(abs(exponent) <= most_exponent ? (exponent + 127) << 23 : SMM_F32_NAN);
}

/// A warp's place in its block.
struct seat {
    uint32_t warp;
    uint32_t row;
    uint32_t first_warp;  ///< Of those that share the row.
    uint32_t k;           ///< Of the thread's first chunk.
};

/// Where a thread writes.
struct share_target {
    char *codes;
    float *row_scale;
};

/// The whole block calls it.
SMM_DEVICE void fold_row(const smm_sweep &sweep, const seat &at, share_source source, const share_target &target,
                         bool exists) {
    __shared__ int32_t of_warps[SMM_SWEEP_WIDE_THREADS / 32];
    const uint32_t row_warps = sweep.fold.row_warps.value;
    const int32_t round = row_warps * SMM_FOLD_SPAN;
    share held;
    int32_t reference = load_share(sweep, source, held);
    uint32_t k = 0;
#pragma unroll 1
    for (; __builtin_expect(k + round < sweep.k, false); k += round) {
        move_along_k(sweep, round, source);
        reference = max(reference, load_share(sweep, source, held));
    }
    of_warps[at.warp] = __reduce_max_sync(smm_all_lanes, reference);
    __syncthreads();
    reference = __reduce_max_sync(smm_all_lanes, of_warps[at.first_warp + min(smm_lane(), row_warps - 1)]);
    if (exists && at.k == 0) {
        *target.row_scale = row_scale(reference);
    }
    __syncthreads();  // Any NaN goes over that scale, and the next row over `of_warps`.
#pragma unroll 1
    for (;; k -= round) {
        if (!store_share(sweep, held, reference, target.codes + k, exists ? sweep.written_k - at.k - k : 0)) {
            *target.row_scale = __uint_as_float(SMM_F32_NAN);
        }
        if (__builtin_expect(k == 0, true)) {
            return;
        }
        move_along_k(sweep, -round, source);
        load_share(sweep, source, held);
    }
}

SMM_DEVICE void fold_task(const smm_sweep &sweep, const seat &at, const smm_task &task) {
    uint32_t rows = sweep.rows;
#pragma unroll 1
    for (uint32_t first_row = task.row * sweep.fold.block_height; first_row < rows; first_row += sweep.row_step) {
        const uint32_t row = first_row + at.row;
        share_source source = {smm_row_address(sweep.source, task.group, row) + source_bytes(sweep, at.k),
                               find_scales(sweep, task.group, smm_divide(row, sweep.fold.block_rows), at.k),
                               row < rows ? int32_t(sweep.k - at.k) : 0};
        // Scales that are tiled per group lie elsewhere, but a wrong prefetch does no harm.
        for_each_chunk(sweep, source, [](int, const share_source &chunk) {
            smm_prefetch_l2(chunk.codes);
            smm_prefetch_l2(chunk.scales);
        });
        const share_target target = {smm_settled(smm_row_address(sweep.target, task.group, row) + at.k),
                                     smm_settled(sweep.fold.row_scales + (task.group * sweep.rows + row))};
        if (first_row < sweep.row_step) {
            rows = smm_wait_for_rows(sweep, task);
            if (first_row >= rows) {
                return;
            }
        }
        if (__builtin_expect(sweep.fold.offsets != nullptr, false)) {
            find_per_group_scales(sweep, row, at.k, source);
        }
        source.elements_left = row < rows ? source.elements_left : 0;
        fold_row(sweep, at, source, target, row < rows);
    }
}

extern "C" __global__ void __launch_bounds__(SMM_SWEEP_WIDE_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_sweep sweep) {
    smm_grid_launch_dependents();
    seat at = {.warp = smm_uniform(threadIdx.x / 32)};
    at.row = smm_divide(at.warp, sweep.fold.row_warps);
    at.first_warp = at.row * sweep.fold.row_warps.value;
    at.k = (at.warp - at.first_warp) * SMM_FOLD_SPAN + smm_lane() * SMM_FOLD_CHUNK;
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < sweep.tasks; index += gridDim.x) {
        fold_task(sweep, at, smm_task_at(sweep, index));
    }
}
