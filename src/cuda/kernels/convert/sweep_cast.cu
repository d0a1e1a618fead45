// SMM_QUANTIZE_CAST with one scale for each matrix, as a sweep: from SMM_SOURCE_TYPE to K-major SMM_RESULT_TYPE.
//
// A K-major source may have any alignment. Of a transposed one a thread reads 8 rows x 8 of K, as vectors across the
// rows, and writes 8 bytes to each row. A warp's reads and writes are then half lines, with no shared memory.
// Assumes (checked by the host): rows of the result are padded to lines; those of a transposed source come in eights
// aligned to 16 bytes, with no mask.
#include "cuda/kernels/convert/codec.cuh"
#include "cuda/kernels/convert/sweep.cuh"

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
    scaling.rule = scaling.rule == SMM_SCALE_AMAX ? SMM_SCALE_AMAX : SMM_SCALE_POW2;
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

SMM_DEVICE void cast_patch(const smm_sweep &sweep, uint32_t index) {
    constexpr int row_patches = SMM_PATCH_ROWS / SMM_PATCH;
    const smm_task task = smm_task_at(sweep, index / SMM_PATCH_LINE_TASKS);
    const uint32_t row = task.span * SMM_PATCH_ROWS + smm_lane() % row_patches * SMM_PATCH;
    const uint32_t k =
        task.row * SMM_PATCH_LINE + (index % SMM_PATCH_LINE_TASKS * 32 + smm_lane()) / row_patches * SMM_PATCH;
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
    char *target = smm_settled(smm_row_address(sweep.target, task.group, row) + k);
    smm_grid_dependency_wait();

    const uint32_t scale_source = load_scale_source(scale_address);
    smm_chunk<16, SMM_PATCH> lines[SMM_PATCH] = {};
    for_each_line([&](int i, const char *line) { smm_load_vectors(line, lines[i].words); });
    const float factor = matrix_factor(sweep, task, scale_source);
#pragma unroll
    for (int r = 0; r < SMM_PATCH; r++, target += sweep.target.row) {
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
        if (row < sweep.rows) {
            smm_store_vectors(target, result.words);
        }
    }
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
            cast_patch(sweep, index);
        } else {
            cast_rows(sweep, smm_task_at(sweep, index));
        }
    });
}
