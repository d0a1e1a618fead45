// SMM_QUANTIZE_CAST with one scale for each matrix, as a sweep: from SMM_SOURCE_TYPE to K-major SMM_RESULT_TYPE.
//
// A K-major source may have any alignment. Of a transposed one a thread reads 8 rows x 8 of K, as vectors across the
// rows, and converts them to 8 bytes for each row. Shared memory regroups those, so that the reads and the writes are
// both whole lines.
// Assumes (checked by the host): rows of the result are whole aligned vectors. Those of a transposed source come in
// eights aligned to 16 bytes, with no mask, and each block then has one turn of tasks.
#include "cuda/convert/device/codec.cuh"
#include "cuda/convert/device/sweep.cuh"

constexpr smm_type source_type = SMM_SOURCE_TYPE;
constexpr smm_type result_type = SMM_RESULT_TYPE;

/// Where a matrix's given scale lies, or the bits of its amax.
SMM_DEVICE const uint32_t *find_scale_source(const smm_sweep &sweep, const smm_task &task) {
    const uint32_t *source = sweep.cast.scale_source;
    if (source != nullptr) {
        source += task.group * sweep.cast.scale_source_stride;
        smm_prefetch_for_group(task, source);
    }
    return source;
}

SMM_DEVICE uint32_t load_scale_source(const uint32_t *source) {
    return source != nullptr ? __ldca(source) : __float_as_uint(1.0F);
}

SMM_DEVICE float matrix_factor(const smm_sweep &sweep, const smm_task &task, uint32_t scale_source) {
    smm_scaling scaling = sweep.cast.scaling;
    scaling.type = SMM_TYPE_F32;
    scaling.global_scale = SMM_GLOBAL_SCALE_NONE;
    if (__builtin_expect(scaling.rule == SMM_SCALE_GIVEN, true)) {
        return smm_given_scale(&scaling, __uint_as_float(scale_source), 1.0F).factor;
    }
    __builtin_assume(scaling.rule != SMM_SCALE_POW2_EPSILON);
    const smm_block_scale scale = smm_find_scale(&scaling, scale_source, 1.0F);
    if (task.row == 0 && task.span == 0) {
        sweep.cast.found_scales[task.group * sweep.cast.found_scales_stride] = __uint_as_float(scale.code);
    }
    return scale.factor;
}

SMM_DEVICE void cast_rows(const smm_sweep &sweep, const smm_task &task) {
    constexpr int elements = SMM_SWEEP_SPAN / 32;
    const uint32_t k = task.span * SMM_SWEEP_SPAN + smm_lane() * elements;
    const int32_t elements_left = sweep.k - k;
    const auto prefetch = [&](const char *source) {
        if (elements_left > 0) {
            smm_prefetch_l2(source);
        }
    };
    const uint32_t *scale_address = find_scale_source(sweep, task);
    smm_cursor cursor = smm_start_task(sweep, task, 2 * k, k, prefetch);
    const uint32_t scale_source = load_scale_source(scale_address);
    float factor = 0;
#pragma unroll 1
    for (; cursor.exists(); cursor.advance(sweep)) {
        smm_chunk<16, elements> chunk[1];
        if (cursor.has_next(sweep)) {
            prefetch(cursor.source + sweep.source.step);
        }
        smm_load_unaligned(sweep, cursor.source, elements_left, chunk);
        if (cursor.row == task.row) {  // Here, so that the scale and the first elements arrive together.
            factor = matrix_factor(sweep, task, scale_source);
        }
        float values[elements];
        smm_decode_chunk<source_type>(chunk[0], values);
#pragma unroll
        for (float &value : values) {
            value *= factor;
        }
        smm_chunk<8, elements> result;
        smm_encode_chunk<result_type>(values, result);
        smm_zero_tail(result, smm_clamp_count(elements_left, elements));
        if (k < sweep.written_k) {
            smm_store_vectors(cursor.target, result.words);
        }
    }
}

constexpr int line_vectors = SMM_PATCH_TILE_K / 16;
static_assert(SMM_PATCH_TILE_ROWS == SMM_PATCH * line_vectors, "a thread's place is its index over, and modulo, 8");
static_assert(32 * SMM_SWEEP_TURN * SMM_PATCH * SMM_PATCH == SMM_PATCH_TILE_ROWS * SMM_PATCH_TILE_K);

/// A row's vectors are permuted by its patch, against bank conflicts.
SMM_DEVICE uint4 &staged_vector(uint32_t row, uint32_t vector) {
    extern __shared__ uint4 staged[];
    return staged[row * line_vectors + (vector ^ row / SMM_PATCH)];
}

/// `lines[i]` holds the patch's rows at its i-th K.
SMM_DEVICE void stage_patch(const smm_chunk<16, SMM_PATCH> (&lines)[SMM_PATCH], float factor, int32_t elements) {
    const uint32_t k_patch = threadIdx.x / line_vectors;
    uint2 *first_row = reinterpret_cast<uint2 *>(&staged_vector(threadIdx.x % line_vectors * SMM_PATCH, k_patch / 2));
#pragma unroll
    for (int r = 0; r < SMM_PATCH; r++) {
        float values[SMM_PATCH];
#pragma unroll
        for (int i = 0; i < SMM_PATCH; i++) {
            float line[SMM_PATCH];
            smm_decode_chunk<source_type>(lines[i], line);
            values[i] = line[r] * factor;
        }
        smm_chunk<8, SMM_PATCH> result;
        smm_encode_chunk<result_type>(values, result);
        smm_zero_tail(result, elements);
        first_row[2 * line_vectors * r + k_patch % 2] = make_uint2(result.words[0], result.words[1]);
    }
}

SMM_DEVICE void write_tile(const smm_sweep &sweep, const smm_task &task) {
    constexpr int rows_at_once = 32 * SMM_SWEEP_TURN / line_vectors;
    const uint32_t vector = threadIdx.x % line_vectors;
    const uint32_t k = task.row * SMM_PATCH_TILE_K + 16 * vector;
    const uint32_t first_row = task.span * SMM_PATCH_TILE_ROWS;
    uint32_t row = threadIdx.x / line_vectors;
    char *target = smm_settled(smm_row_address(sweep.target, task.group, first_row + row) + k);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SMM_PATCH_TILE_ROWS / rows_at_once; i++, row += rows_at_once) {
        const uint4 codes = staged_vector(row, vector);
        if (k < sweep.written_k && first_row + row < sweep.rows) {
            __stwb(reinterpret_cast<uint4 *>(target), codes);
        }
        target = smm_settled(target + rows_at_once * sweep.target.row);
    }
}

SMM_DEVICE void cast_tile(const smm_sweep &sweep, const smm_task &task) {
    const uint32_t row = task.span * SMM_PATCH_TILE_ROWS + threadIdx.x % line_vectors * SMM_PATCH;
    const uint32_t k = task.row * SMM_PATCH_TILE_K + threadIdx.x / line_vectors * SMM_PATCH;
    const int32_t elements = row < sweep.rows ? smm_clamp_count(sweep.k - k, SMM_PATCH) : 0;
    const char *const source = sweep.source.data + (task.group * sweep.source.group + k * sweep.k_stride + 2 * row);
    const auto for_each_line = [&](auto visit) {
        const char *line = smm_settled(source);
#pragma unroll
        for (int i = 0; i < SMM_PATCH; i++, line = smm_settled(line + sweep.k_stride)) {
            if (i < elements) {
                visit(i, line);
            }
        }
    };
    for_each_line([](int, const char *line) { smm_prefetch_l2(line); });
    const uint32_t *scale_address = find_scale_source(sweep, task);
    smm_grid_dependency_wait();

    const uint32_t scale_source = load_scale_source(scale_address);
    smm_chunk<16, SMM_PATCH> lines[SMM_PATCH] = {};
    for_each_line([&](int i, const char *line) { smm_load_vectors(line, lines[i].words); });
    stage_patch(lines, matrix_factor(sweep, task, scale_source), elements);
    write_tile(sweep, task);
}

// Before sm_89 FP8 is encoded in software.
#if __CUDA_ARCH__ >= 890
constexpr int most_registers = 64;
#else
constexpr int most_registers = 80;
#endif

extern "C" __global__ void __maxnreg__(most_registers) SMM_KERNEL_NAME(const __grid_constant__ smm_sweep_pair pair) {
    smm_for_each_task(pair, [](const smm_sweep &sweep, uint32_t index) {
        if (sweep.cast.transposes) {
            cast_tile(sweep, smm_task_at(sweep, index / SMM_SWEEP_TURN));
        } else {
            cast_rows(sweep, smm_task_at(sweep, index));
        }
    });
}
