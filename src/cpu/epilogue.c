// Each step is a pass over one row of a tile, in a loop that the compiler can vectorise.
#include "cpu/epilogue.h"

#include "core/scaling.h"
#include "cpu/activation.h"

static inline void load_typed(smm_type type, const void *data, int64_t first, int64_t stride, int64_t count,
                              float *values) {
    for (int64_t i = 0; i < count; i++) {
        values[i] = smm_load(type, data, first + i * stride);
    }
}

static void load_run(smm_type type, const void *data, int64_t first, int64_t stride, int64_t count, float *values) {
    if (type == SMM_TYPE_F32) {
        load_typed(SMM_TYPE_F32, data, first, stride, count, values);
    } else if (type == SMM_TYPE_BF16) {
        load_typed(SMM_TYPE_BF16, data, first, stride, count, values);
    } else if (type == SMM_TYPE_F16) {
        load_typed(SMM_TYPE_F16, data, first, stride, count, values);
    } else {
        load_typed(type, data, first, stride, count, values);
    }
}

// Loads what `source` holds for each column of the tile, in row `row` of D.
static void load_columns(const smm_tile *tile, int64_t row, smm_broadcast source, const void *data, float *values) {
    const int64_t origin = tile->segment.group * source.group_stride + row * source.row_stride;
    const int64_t run = smm_gating_of(tile->desc->activation) == SMM_GATING_HALVES ? tile->columns / 2 : tile->columns;
    for (int64_t column = 0; column < tile->columns; column += run) {
        load_run(source.type, data, origin + smm_tile_b_row(tile, column) * source.column_stride, source.column_stride,
                 run, values + column);
    }
}

static void apply_global_scale(const smm_tile *tile, const smm_operand *operand, const float *scales, double *sums) {
    if (operand->global_scale == SMM_GLOBAL_SCALE_NONE) {
        return;
    }
    const double scale = scales[operand->global_scale_per_group ? tile->segment.group : 0];
    const bool divides = operand->global_scale == SMM_GLOBAL_SCALE_DIVIDES;
    for (int64_t i = 0; i < tile->columns; i++) {
        sums[i] = divides ? sums[i] / scale : sums[i] * scale;
    }
}

static void apply_broadcast(const smm_tile *tile, int64_t row, smm_broadcast source, const void *data, bool multiplies,
                            double *sums) {
    if (source.type == SMM_TYPE_NONE) {
        return;
    }
    float values[SMM_TILE_MAX_COLUMNS] = {0};
    load_columns(tile, row, source, data, values);
    for (int64_t i = 0; i < tile->columns; i++) {
        sums[i] = multiplies ? sums[i] * values[i] : sums[i] + values[i];
    }
}

static double activated(const smm_gemm_desc *desc, const double *x, int64_t i, int64_t outputs) {
    const bool in_pairs = smm_gating_of(desc->activation) == SMM_GATING_PAIRS;
    if (!smm_is_gated(desc->activation)) {
        return smm_activation_curve(desc->activation, x[i]);
    }
    return smm_gated(desc->activation, desc->gate_limit, x[in_pairs ? 2 * i : i],
                     x[in_pairs ? 2 * i + 1 : i + outputs]);
}

// Leaves D's values, not yet rounded, at the start of `sums`, and returns their count.
static int64_t evaluate(const smm_tile *tile, int64_t row, double *sums) {
    const smm_gemm_desc *desc = tile->desc;
    const smm_gemm_args *args = tile->args;
    const smm_broadcast c = {desc->c.type, desc->c.row_stride, desc->c.column_stride, desc->c.group_stride};
    apply_global_scale(tile, &desc->a, args->a.global_scale, sums);
    apply_global_scale(tile, &desc->b, args->b.global_scale, sums);
    apply_broadcast(tile, row, desc->alpha, args->alpha, true, sums);
    apply_broadcast(tile, row, desc->bias, args->bias, false, sums);
    apply_broadcast(tile, row, c, args->c, false, sums);
    const int64_t outputs = smm_is_gated(desc->activation) ? tile->columns / 2 : tile->columns;
    if (desc->activation != SMM_ACTIVATION_NONE) {
        for (int64_t i = 0; i < outputs; i++) {
            sums[i] = activated(desc, sums, i, outputs);
        }
    }
    if (desc->has_output_scale) {
        const double scale = *args->output_scale;
        for (int64_t i = 0; i < outputs; i++) {
            sums[i] *= scale;
        }
    }
    return outputs;
}

static inline void store_typed(smm_type type, void *d, int64_t first, int64_t stride, int64_t count,
                               const float *values) {
    for (int64_t i = 0; i < count; i++) {
        smm_store(type, d, first + i * stride, values[i]);
    }
}

// Takes `count` values from `column` of D, which starts a block. Writes their scales, and scales them in place.
static void scale_blocks(const smm_gemm_desc *desc, float *scales, int64_t group, int64_t row, int64_t column,
                         int64_t count, float *values) {
    const smm_scaling scaling = smm_scaling_of_result(desc->d.type, desc->d_rule);
    const smm_scales *layout = &desc->d_scales;
    for (int64_t first = 0; first < count; first += SMM_D_SCALE_BLOCK) {
        const int64_t end = smm_min(first + SMM_D_SCALE_BLOCK, count);
        uint32_t amax = 0;
        for (int64_t i = first; i < end; i++) {
            amax = smm_amax_with(amax, values[i], scaling.finite_only);
        }
        const smm_block_scale scale = smm_find_scale(&scaling, amax, 1);
        const int64_t block = (column + first) / SMM_D_SCALE_BLOCK;
        scales[group * layout->group_stride + row * layout->row_stride + block * layout->k_stride] =
            smm_f32_from_bits(scale.code);
        for (int64_t i = first; i < end; i++) {
            values[i] = smm_apply_scale(scaling.rule, values[i], scale);
        }
    }
}

static void store_row(const smm_tile *tile, int64_t row, int64_t count, const double *values) {
    const smm_matrix *d = &tile->desc->d;
    const int64_t column = smm_is_gated(tile->desc->activation) ? tile->first_column / 2 : tile->first_column;
    const int64_t first = tile->segment.group * d->group_stride + row * d->row_stride + column * d->column_stride;
    float nearest[SMM_TILE_MAX_COLUMNS];
    for (int64_t i = 0; i < count; i++) {
        nearest[i] = (float)values[i];
    }
    if (tile->desc->d_scales.type != SMM_TYPE_NONE) {
        scale_blocks(tile->desc, tile->args->d_scales, tile->segment.group, row, column, count, nearest);
        store_typed(d->type, tile->args->d, first, d->column_stride, count, nearest);
        return;
    }
    switch (d->type) {
        case SMM_TYPE_F32:
            store_typed(SMM_TYPE_F32, tile->args->d, first, d->column_stride, count, nearest);
            return;
        case SMM_TYPE_BF16:
            store_typed(SMM_TYPE_BF16, tile->args->d, first, d->column_stride, count, nearest);
            break;
        case SMM_TYPE_F16:
            store_typed(SMM_TYPE_F16, tile->args->d, first, d->column_stride, count, nearest);
            break;
        default:
            store_typed(d->type, tile->args->d, first, d->column_stride, count, nearest);
    }
    // Going through f32 rounds twice, which can matter only where the f32 is a tie: then its low bits are zero.
    const uint32_t low_bits = (1U << (22 - smm_format_of(d->type).mantissa_bits)) - 1;
    for (int64_t i = 0; i < count; i++) {
        if ((smm_f32_bits(nearest[i]) & low_bits) == 0) {
            smm_store_double(d->type, tile->args->d, first + i * d->column_stride, values[i]);
        }
    }
}

void smm_finish_row(const smm_tile *tile, int64_t row, double *sums) {
    row += tile->first_row;
    store_row(tile, row, evaluate(tile, row, sums), sums);
}

void smm_finish_row_f32(const smm_tile *tile, int64_t row, const float *sums) {
    double widened[SMM_TILE_MAX_COLUMNS] = {0};
    for (int64_t i = 0; i < tile->columns; i++) {
        widened[i] = sums[i];
    }
    smm_finish_row(tile, row, widened);
}

void smm_zero_rows(const smm_gemm_desc *desc, const smm_gemm_args *args, int64_t first, int64_t end) {
    const int64_t columns = smm_output_columns(desc);
    for (int64_t row = first; row < end; row++) {
        for (int64_t column = 0; column < columns; column++) {
            smm_store_code(desc->d.type, args->d, row * desc->d.row_stride + column * desc->d.column_stride, 0);
            if (desc->d_scales.type != SMM_TYPE_NONE && column % SMM_D_SCALE_BLOCK == 0) {
                scale_blocks(desc, args->d_scales, 0, row, column, 1, &(float){0});
            }
        }
    }
}
