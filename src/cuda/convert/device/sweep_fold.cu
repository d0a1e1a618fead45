// SMM_PREPASS_FOLD (cuda/plan/prepass.h) of SMM_SOURCE_TYPE, in either order.
//
// A few warps share a row and hold a span of it each, in registers, while they agree on its reference through shared
// memory. What does not fit there is read twice. A block may take several rows of a group at once.
// Every row is written folded. The block then votes, and a row that should not have been is read and written again,
// each address by the thread that wrote it before.
// With SMM_IS_ALIGNED it assumes (checked by the host) that K is in whole chunks, each of them one aligned vector.
#include "cuda/convert/device/fold.cuh"
#include "cuda/convert/device/scales.cuh"
#include "cuda/convert/device/sweep.cuh"

constexpr int bits = SMM_SOURCE_TYPE == SMM_TYPE_E2M1 ? 4 : 8;
constexpr int chunk_stride = 32 * SMM_FOLD_CHUNK;
constexpr int chunks = SMM_FOLD_SPAN / chunk_stride;
constexpr int32_t nan_code = 0xFF;
constexpr int32_t code_of_one = 127;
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

SMM_DEVICE bool has_long_blocks(const smm_sweep &sweep) {
    return 1U << sweep.fold.scales.block_shift > SMM_FOLD_CHUNK;
}

/// Writes a thread's next chunks in the order that was asked for. The whole warp calls it.
template <int Count>
SMM_DEVICE void store_chunks(const smm_sweep &sweep, smm_folded (&results)[Count], char *target, int32_t bytes_left) {
    if (sweep.fold.interleaves) {
#pragma unroll
        for (smm_folded &result : results) {
            smm_interleave(result);
        }
    }
#pragma unroll
    for (int c = 0; c < Count; c++) {
        if (c * chunk_stride < bytes_left) {
            smm_store_vectors(target + c * chunk_stride, results[c].words);
        }
    }
}

/// Lets a loop pass over the chunks without indexing registers.
SMM_DEVICE void drop_first_chunk(share &held) {
#pragma unroll
    for (int c = 1; c < chunks; c++) {
        held.codes[c - 1] = held.codes[c];
        held.scales[c - 1] = held.scales[c];
    }
}

/// Returns whether folding was allowed. It uses up `held`.
SMM_DEVICE bool store_folded(const smm_sweep &sweep, share &held, int32_t reference, char *target, int32_t bytes_left) {
    smm_folded results[chunks];
    bool is_allowed = true;
#pragma unroll
    for (int c = 0; c < chunks; c++) {
        is_allowed &= smm_fold_quickly(held.codes[c], shift_of(held.scales[c], reference), results[c]) |
                      (held.scales[c] == of_zeros);
    }
    store_chunks(sweep, results, target, bytes_left);
    if (__builtin_expect(__all_sync(smm_all_lanes, is_allowed), true)) {
        return true;
    }
    is_allowed = true;
#pragma unroll 1
    for (int done = 0; done < SMM_FOLD_SPAN; done += chunk_stride, drop_first_chunk(held)) {
        smm_folded result[1];
        is_allowed &=
            smm_fold_with_care(held.codes[0], shift_of(held.scales[0], reference), has_long_blocks(sweep), result[0]);
        store_chunks(sweep, result, target + done, bytes_left - done);
    }
    return is_allowed;
}

/// Writes elements and code bytes, for a thread whose first chunk is at `k` of `row`. It uses up `held`.
SMM_DEVICE void store_unfolded(const smm_sweep &sweep, share &held, char *row, uint32_t k) {
#pragma unroll 1
    for (int c = 0; c < chunks; c++, k += chunk_stride, drop_first_chunk(held)) {
        smm_folded result[1];
        smm_keep_values(held.codes[0], result[0]);
        store_chunks(sweep, result, row + k, sweep.written_k - k);
        // The halves of a long block have the same code, unless one has `of_zeros`, which is below them all.
        const int32_t code =
            max(held.scales[0], __shfl_xor_sync(smm_all_lanes, held.scales[0], has_long_blocks(sweep)));
        if (k < sweep.written_k) {
            row[sweep.written_k + k / SMM_FOLD_CHUNK] = char(code == of_zeros ? code_of_one : code);
        }
    }
}

SMM_DEVICE float row_scale(int32_t reference) {
    const int32_t exponent = reference == of_zeros ? 0 : reference - 127 - (bits == 4 ? int32_t{kE2m1Lift} : 0);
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

/// The largest `value` among the threads that share a row. The whole block calls it, and passes another barrier before
/// it does so again.
SMM_DEVICE int32_t largest_in_row(const smm_sweep &sweep, const seat &at, int32_t value) {
    __shared__ int32_t of_warps[SMM_SWEEP_WIDE_THREADS / 32];
    of_warps[at.warp] = __reduce_max_sync(smm_all_lanes, value);
    __syncthreads();
    return __reduce_max_sync(smm_all_lanes, of_warps[at.first_warp + min(smm_lane(), sweep.fold.row_warps.value - 1)]);
}

/// Goes over what fold_row() wrote. The row's warps call it.
SMM_DEVICE void unfold_row(const smm_sweep &sweep, const seat &at, share_source source, const share_target &target) {
    const int32_t round = sweep.fold.row_warps.value * SMM_FOLD_SPAN;
    if (at.k == 0) {
        *target.row_scale = __uint_as_float(SMM_F32_NAN);
    }
#pragma unroll 1
    for (uint32_t k = 0; k < sweep.k; k += round, move_along_k(sweep, round, source)) {
        share held;
        load_share(sweep, source, held);
        store_unfolded(sweep, held, target.codes - at.k, at.k + k);
    }
}

/// Takes over from the first load_share(), which gave `held` and `reference`. The whole block calls it.
SMM_DEVICE void fold_row(const smm_sweep &sweep, const seat &at, share_source source, share &held, int32_t reference,
                         const share_target &target, bool exists) {
    const int32_t round = sweep.fold.row_warps.value * SMM_FOLD_SPAN;
    uint32_t k = 0;
#pragma unroll 1
    for (; __builtin_expect(k + round < sweep.k, false); k += round) {
        move_along_k(sweep, round, source);
        reference = max(reference, load_share(sweep, source, held));
    }
    reference = largest_in_row(sweep, at, reference);
    const float scale = row_scale(reference);
    if (exists && at.k == 0) {
        *target.row_scale = scale;
    }
    bool is_allowed = !isnan(scale);
#pragma unroll 1
    for (;; k -= round) {
        is_allowed &= store_folded(sweep, held, reference, target.codes + k, exists ? sweep.written_k - at.k - k : 0);
        if (__builtin_expect(k == 0, true)) {
            break;
        }
        move_along_k(sweep, -round, source);
        load_share(sweep, source, held);
    }
    const bool refuses = exists && !is_allowed;
    if (__builtin_expect(__syncthreads_or(refuses), false)) {
        if (largest_in_row(sweep, at, refuses)) {
            unfold_row(sweep, at, source, target);
        }
        __syncthreads();
    }
}

SMM_DEVICE share_source source_of(const smm_sweep &sweep, const seat &at, uint32_t group, uint32_t row, uint32_t rows) {
    return {smm_row_address(sweep.source, group, row) + source_bytes(sweep, at.k),
            find_scales(sweep, group, smm_divide(row, sweep.fold.block_rows), at.k),
            row < rows ? int32_t(sweep.k - at.k) : 0};
}

/// Scales that are tiled per group lie elsewhere, but a wrong prefetch does no harm.
SMM_DEVICE void prefetch_share(const smm_sweep &sweep, const share_source &source) {
    for_each_chunk(sweep, source, [](int, const share_source &chunk) {
        smm_prefetch_l2(chunk.codes);
        smm_prefetch_l2(chunk.scales);
    });
}

SMM_DEVICE void fold_task(const smm_sweep &sweep, const seat &at, const smm_task &task) {
    uint32_t rows = sweep.rows;
#pragma unroll 1
    for (uint32_t first_row = task.row * sweep.fold.block_height; first_row < rows; first_row += sweep.row_step) {
        const uint32_t row = first_row + at.row;
        share_source source = source_of(sweep, at, task.group, row, rows);
        const share_target target = {smm_settled(smm_row_address(sweep.target, task.group, row) + at.k),
                                     smm_settled(sweep.fold.row_scales + (task.group * sweep.rows + row))};
        int32_t count = rows;
        if (first_row < sweep.row_step) {
            prefetch_share(sweep, source);
            count = smm_wait_for_count(sweep, task);
            smm_grid_launch_dependents();  // Only now, so that the next kernel may read the counts without waiting.
        }
        if (__builtin_expect(sweep.fold.offsets != nullptr, false)) {
            find_per_group_scales(sweep, row, at.k, source);
        }
        // A first row is read while its count is on the way, and dropped if it proves to lie past the mask.
        share held;
        const int32_t reference = load_share(sweep, source, held);
        rows = smm_uniform(smm_clamp_count(count, sweep.rows));
        if (first_row >= rows) {
            return;
        }
        if (row + sweep.row_step < rows) {
            prefetch_share(sweep, source_of(sweep, at, task.group, row + sweep.row_step, rows));
        }
        fold_row(sweep, at, source, held, reference, target, row < rows);
    }
}

extern "C" __global__ void __launch_bounds__(SMM_SWEEP_WIDE_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_sweep sweep) {
    seat at = {.warp = smm_uniform(threadIdx.x / 32)};
    at.row = smm_divide(at.warp, sweep.fold.row_warps);
    at.first_warp = at.row * sweep.fold.row_warps.value;
    at.k = (at.warp - at.first_warp) * SMM_FOLD_SPAN + smm_lane() * SMM_FOLD_CHUNK;
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < sweep.tasks; index += gridDim.x) {
        fold_task(sweep, at, smm_task_at(sweep, index));
    }
}
