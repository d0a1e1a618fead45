#include "operand.h"

#include <inttypes.h>

#include "core/formats.h"
#include "core/packing.h"

enum { TILE_ROWS = 128, TILE_BLOCKS = 4, TILE_BYTES = TILE_ROWS * TILE_BLOCKS };

/// A block size of 0 spans the axis.
static int64_t block_count(int64_t size, int64_t block) {
    return block <= 0 ? 1 : size / block + (size % block != 0);
}

int ffi_read_operand(const ffi_operand_form *form, const TVMFFIAny *data, const TVMFFIAny *scales,
                     const TVMFFIAny *global_scale, ffi_operand *operand) {
    FFI_TRY(ffi_read_tensor(data, form->name, &operand->data));
    FFI_TRY(ffi_read_tensor(scales, form->scale_name, &operand->scales));
    return ffi_read_tensor(global_scale, form->global_name, &operand->global_scale);
}

static int describe_packed_data(const ffi_operand_form *form, const ffi_tensor *data, bool grouped,
                                ffi_matrix *extents) {
    *extents = (ffi_matrix){{data->rank == 2 ? data->shape[0] : 1, 0}, {form->packing.rows, 0}, {form->packing.k, 0}};
    if (data->rank != 1 + grouped) {
        return FFI_INVALID("%s has shape %s but must have %d axes", data->name,
                           ffi_matrix_text(extents, FFI_AXES_ROWS_FIRST, data->rank == 2).chars, 2 + grouped);
    }
    return 0;
}

int ffi_describe_data(const ffi_operand_form *form, const ffi_tensor *data, bool grouped, smm_operand *desc,
                      ffi_matrix *extents) {
    FFI_TRY(ffi_read_type(data, &form->types, &desc->type));
    if (form->packing.code != 0) {
        return describe_packed_data(form, data, grouped, extents);
    }
    FFI_TRY(ffi_read_matrix(data, (ffi_axes)form->axes, grouped, extents));
    if (smm_type_is_4_bit(desc->type)) {
        FFI_TRY(ffi_unpack_nibbles(data, extents));
    }
    // Frameworks give an axis of one element any stride. An aligned one spares the plan a needless copy.
    if (extents->rows.size == 1 && extents->columns.stride == 1) {
        extents->rows.stride = 32 * block_count(extents->columns.size, 32);
    }
    if (extents->groups.size == 1) {
        extents->groups.stride = 0;
    }
    desc->row_order = (smm_row_order)form->row_order;
    desc->alignment = ffi_alignment(data);
    return ffi_matrix_strides(data, extents, &desc->row_stride, &desc->k_stride, &desc->group_stride);
}

static bool same_sizes(const ffi_matrix *a, const ffi_matrix *b) {
    return a->groups.size == b->groups.size && a->rows.size == b->rows.size && a->columns.size == b->columns.size;
}

/// Whether scales that fit either way round have their K axis first.
static int square_is_swapped(ffi_scale_order order, const ffi_tensor *scales, const ffi_matrix *as_k, bool *swapped) {
    const bool last_is_fastest = as_k->columns.stride <= as_k->rows.stride;
    if (order == FFI_SCALES_SQUARE_REFUSED && as_k->rows.size > 1) {
        return FFI_INVALID("%s has shape %s, which fits both layouts, so scale_major_mode must be \"K\" or \"MN\"",
                           scales->name, ffi_shape_text(scales).chars);
    }
    *swapped = order == FFI_SCALES_SQUARE_MN || (order == FFI_SCALES_SQUARE_K_FASTEST && !last_is_fastest) ||
               (order == FFI_SCALES_SQUARE_ROWS_FASTEST && last_is_fastest);
    return 0;
}

static int read_scale_grid(const ffi_operand_form *form, const ffi_operand *operand, const ffi_matrix *wanted,
                           bool grouped, ffi_matrix *grid) {
    const ffi_scale_order order = (ffi_scale_order)form->scale_order;
    const ffi_tensor *scales = &operand->scales;
    if (scales->rank == 2 + grouped) {
        ffi_matrix as_k;
        FFI_TRY(ffi_read_matrix(scales, FFI_AXES_ROWS_FIRST, grouped, &as_k));
        const ffi_matrix as_mn = {as_k.groups, as_k.columns, as_k.rows};
        const bool fits_k = order != FFI_SCALES_MN && same_sizes(&as_k, wanted);
        bool swapped = order != FFI_SCALES_K && same_sizes(&as_mn, wanted);
        if (fits_k && swapped) {
            FFI_TRY(square_is_swapped(order, scales, &as_k, &swapped));
        }
        if (fits_k || swapped) {
            *grid = swapped ? as_mn : as_k;
            return 0;
        }
    }
    const bool mn = order == FFI_SCALES_MN || order == FFI_SCALES_SQUARE_MN;
    return FFI_INVALID("%s has shape %s but must have shape %s: one scale for each %" PRId64 " x %" PRId64
                       " block of %s, whose shape is %s",
                       scales->name, ffi_shape_text(scales).chars,
                       ffi_matrix_text(wanted, mn ? FFI_AXES_COLUMNS_FIRST : FFI_AXES_ROWS_FIRST, grouped).chars,
                       form->block_rows, form->block_k, operand->data.name, ffi_shape_text(&operand->data).chars);
}

static int describe_strided_scales(const ffi_operand_form *form, const ffi_operand *operand, const ffi_matrix *extents,
                                   bool grouped, smm_scales *desc) {
    const ffi_tensor *scales = &operand->scales;
    ffi_matrix grid = {{extents->groups.size, 0},
                       {block_count(extents->rows.size, form->block_rows), 0},
                       {block_count(extents->columns.size, form->block_k), 0}};
    if (form->block_rows == 0 && form->block_k == 0) {
        const int64_t count = ffi_element_count(scales);
        if (count != 1 && (count != grid.groups.size || scales->shape[0] != count)) {
            return FFI_INVALID("%s has shape %s but must hold one scale%s", scales->name, ffi_shape_text(scales).chars,
                               grouped ? ", or one for each group" : "");
        }
        grid.groups.stride = count > 1 ? scales->strides[0] : 0;
    } else {
        const ffi_matrix wanted = grid;
        FFI_TRY(read_scale_grid(form, operand, &wanted, grouped, &grid));
    }
    if (grid.groups.size == 1) {
        grid.groups.stride = 0;
    }
    return ffi_matrix_strides(scales, &grid, &desc->row_stride, &desc->k_stride, &desc->group_stride);
}

/// The six-axis view of tiles does carry meaning, and a copy made contiguous has lost the layout.
static int check_six_axis_view(const ffi_operand_form *form, const ffi_tensor *scales, const ffi_matrix *extents) {
    const int64_t row_tiles = block_count(extents->rows.size, TILE_ROWS);
    const int64_t k_tiles = block_count(block_count(extents->columns.size, form->block_k), TILE_BLOCKS);
    const int64_t shape[] = {32, 4, row_tiles, TILE_BLOCKS, k_tiles, extents->groups.size};
    const int64_t strides[] = {16, 4, TILE_BYTES * k_tiles, 1, TILE_BYTES, TILE_BYTES * k_tiles * row_tiles};
    for (int32_t i = 0; i < scales->rank; i++) {
        if (scales->shape[i] != shape[i] || (shape[i] > 1 && scales->strides[i] != strides[i])) {
            return FFI_INVALID("%s has shape %s and strides %s but must have shape %s and strides %s", scales->name,
                               ffi_shape_text(scales).chars, ffi_tuple_text(scales->strides, 6).chars,
                               ffi_tuple_text(shape, 6).chars, ffi_tuple_text(strides, 6).chars);
        }
    }
    return 0;
}

int ffi_check_factors(const ffi_tensor *tensor, int64_t groups) {
    static const ffi_types f32 = {.allowed = FFI_TYPE_BIT(SMM_TYPE_F32)};
    smm_type type = SMM_TYPE_NONE;
    FFI_TRY(ffi_read_type(tensor, &f32, &type));
    const int64_t count = ffi_element_count(tensor);
    if (count != 1 && count != groups) {
        return FFI_INVALID("%s has shape %s but must hold one value%s", tensor->name, ffi_shape_text(tensor).chars,
                           groups != 1 ? ", or one for each group" : "");
    }
    return ffi_check_buffer(tensor, 0, "it");
}

int ffi_describe_scales(const ffi_operand_form *form, const ffi_operand *operand, const ffi_matrix *extents,
                        bool grouped, smm_operand *desc) {
    if (operand->global_scale.present) {
        FFI_TRY(ffi_check_factors(&operand->global_scale, extents->groups.size));
        desc->global_scale = (smm_global_scale)form->global_scale;
        desc->global_scale_per_group = ffi_element_count(&operand->global_scale) != 1;
    }
    if (form->scale_types.allowed == 0) {
        return operand->scales.present
                   ? FFI_INVALID("%s is given but must be None for this %s", form->scale_name, form->name)
                   : 0;
    }
    desc->scales.block_rows = form->block_rows;
    desc->scales.block_k = form->block_k;
    if (form->packing.code != 0) {
        desc->scales.type = (smm_type)form->packing.scale_type;
        return 0;
    }
    FFI_TRY(ffi_read_type(&operand->scales, &form->scale_types, &desc->scales.type));
    desc->scales.layout = (smm_scale_layout)form->scale_layout;
    desc->scales_alignment = ffi_alignment(&operand->scales);
    if (desc->scales.layout == SMM_SCALES_STRIDED) {
        return describe_strided_scales(form, operand, extents, grouped, &desc->scales);
    }
    if (form->axes == FFI_AXES_GROUPS_LAST && operand->scales.rank == 6) {
        return check_six_axis_view(form, &operand->scales, extents);
    }
    return 0;
}

int ffi_check_packed(const ffi_tensor *packed, const smm_gemm_desc *desc) {
    FFI_TRY(ffi_require(packed));
    return ffi_check_buffer(packed, (size_t)(desc->groups * smm_packed_layout_of(desc).group_bytes),
                            "its packed layout");
}

int ffi_describe_weight(const ffi_operand_form *form, const ffi_operand *weight, const ffi_tensor *zero_points,
                        const ffi_matrix *extents, bool grouped, smm_gemm_desc *desc) {
    FFI_TRY(ffi_describe_scales(form, weight, extents, grouped, &desc->b));
    desc->b_packing = (uint32_t)form->packing.code;
    desc->b_is_constant = form->is_constant || desc->b_packing != 0;
    if (desc->b_packing == 0) {
        return ffi_describe_zero_points(zero_points, &desc->b, extents->groups.size, desc->n, desc->k,
                                        &desc->b_zero_points);
    }
    desc->b_zero_points.type = form->packing.has_zero_points ? SMM_TYPE_I8 : SMM_TYPE_NONE;
    return ffi_check_packed(&weight->data, desc);
}

void ffi_describe_cast(const ffi_operand_form *form, smm_operand *desc) {
    desc->cast_type = (smm_type)form->cast_type;
    desc->cast_rule = (smm_scale_rule)form->scale_rule;
    if (desc->cast_rule != SMM_SCALE_GIVEN) {
        desc->scales.type = form->cast_scale_type != SMM_TYPE_NONE ? (smm_type)form->cast_scale_type : SMM_TYPE_F32;
        desc->scales.block_rows = form->block_rows;
        desc->scales.block_k = form->block_k;
    }
}

int ffi_describe_bias(const ffi_tensor *bias, smm_gemm_desc *desc) {
    static const ffi_types wide = {.allowed = FFI_WIDE_TYPES};
    FFI_TRY(ffi_read_type(bias, &wide, &desc->bias.type));
    const bool per_group = bias->rank == 2 && bias->shape[0] == desc->groups;
    const bool shared = bias->rank == 1 || (bias->rank == 2 && bias->shape[0] == 1);
    if (!(per_group || shared) || bias->shape[bias->rank - 1] != desc->n) {
        return FFI_INVALID("%s has shape %s but must have shape (%" PRId64 ",)%s", bias->name,
                           ffi_shape_text(bias).chars, desc->n,
                           desc->groups > 1 ? ", or one such row for each group" : "");
    }
    desc->bias.column_stride = bias->strides[bias->rank - 1];
    desc->bias.group_stride = shared ? 0 : bias->strides[0];
    return 0;
}

int ffi_describe_zero_points(const ffi_tensor *zero_points, const smm_operand *operand, int64_t groups, int64_t rows,
                             int64_t k, smm_matrix *desc) {
    static const ffi_types i8 = {.allowed = FFI_TYPE_BIT(SMM_TYPE_I8)};
    if (!zero_points->present) {
        return 0;
    }
    const bool grouped = groups != 1 || zero_points->rank == 3;
    const ffi_matrix wanted = {{groups, 0}, {rows, 0}, {block_count(k, operand->scales.block_k), 0}};
    ffi_matrix grid;
    FFI_TRY(ffi_read_type(zero_points, &i8, &desc->type));
    FFI_TRY(ffi_read_matrix(zero_points, FFI_AXES_ROWS_FIRST, grouped, &grid));
    if (!same_sizes(&grid, &wanted)) {
        return FFI_INVALID("%s has shape %s but must have that of the scales, %s", zero_points->name,
                           ffi_shape_text(zero_points).chars,
                           ffi_matrix_text(&wanted, FFI_AXES_ROWS_FIRST, grouped).chars);
    }
    return ffi_matrix_strides(zero_points, &grid, &desc->row_stride, &desc->column_stride, &desc->group_stride);
}

size_t ffi_tiled_bytes(const smm_scales *scales, const ffi_matrix *extents) {
    const int64_t tile_rows = scales->layout == SMM_SCALES_TILED_8X4 ? 8 : TILE_ROWS;
    const int64_t k_tiles = block_count(block_count(extents->columns.size, scales->block_k), TILE_BLOCKS);
    return (size_t)(extents->groups.size * block_count(extents->rows.size, tile_rows) * tile_rows * k_tiles *
                    TILE_BLOCKS);
}

int ffi_check_tiled_scales(const ffi_operand *operand, const smm_operand *desc, size_t bytes) {
    static const char *const layouts[] = {
        [SMM_SCALES_TILED_128X4] = "the 128x4 layout",
        [SMM_SCALES_TILED_8X4] = "the 8x4 layout",
        [SMM_SCALES_TILED_128X4_PER_GROUP] = "the 128x4 layout, padded for each group,",
    };
    const smm_scale_layout layout = desc->scales.layout;
    return layout == SMM_SCALES_STRIDED ? 0 : ffi_check_buffer(&operand->scales, bytes, layouts[layout]);
}
