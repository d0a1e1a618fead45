#include "form.h"

#include <stdlib.h>
#include <string.h>

const ffi_field FFI_TYPES_FIELDS[] = {
    FFI_NUMBER_FIELD(ffi_types, allowed),
    FFI_NUMBER_FIELD(ffi_types, bytes),
    FFI_NUMBER_FIELD(ffi_types, recast),
    {0},
};

static const ffi_field PACKING_FIELDS[] = {
    FFI_NUMBER_FIELD(ffi_packing, code),
    FFI_NUMBER_FIELD(ffi_packing, rows),
    FFI_NUMBER_FIELD(ffi_packing, k),
    FFI_NUMBER_FIELD(ffi_packing, scale_type),
    FFI_NUMBER_FIELD(ffi_packing, has_zero_points),
    {0},
};

const ffi_field FFI_OPERAND_FIELDS[] = {
    FFI_NAME_FIELD(ffi_operand_form, name),
    FFI_STRUCT_FIELD(ffi_operand_form, types, FFI_TYPES_FIELDS),
    FFI_NUMBER_FIELD(ffi_operand_form, axes),
    FFI_NUMBER_FIELD(ffi_operand_form, row_order),
    FFI_NAME_FIELD(ffi_operand_form, scale_name),
    FFI_STRUCT_FIELD(ffi_operand_form, scale_types, FFI_TYPES_FIELDS),
    FFI_NUMBER_FIELD(ffi_operand_form, scale_layout),
    FFI_NUMBER_FIELD(ffi_operand_form, scale_order),
    FFI_NUMBER_FIELD(ffi_operand_form, block_rows),
    FFI_NUMBER_FIELD(ffi_operand_form, block_k),
    FFI_NAME_FIELD(ffi_operand_form, global_name),
    FFI_NUMBER_FIELD(ffi_operand_form, global_scale),
    FFI_NUMBER_FIELD(ffi_operand_form, cast_type),
    FFI_NUMBER_FIELD(ffi_operand_form, scale_rule),
    FFI_NUMBER_FIELD(ffi_operand_form, cast_scale_type),
    FFI_NUMBER_FIELD(ffi_operand_form, has_pooled_scale),
    FFI_NUMBER_FIELD(ffi_operand_form, scale_may_be_per_row),
    FFI_NUMBER_FIELD(ffi_operand_form, is_constant),
    FFI_STRUCT_FIELD(ffi_operand_form, packing, PACKING_FIELDS),
    {0},
};

static int set_field(char *form, const ffi_field *field, const char *path, const TVMFFIAny *value) {
    const char *rest = path;
    while (field->name != NULL) {
        const size_t length = strlen(field->name);
        if (strncmp(rest, field->name, length) != 0 || rest[length] != (field->members != NULL ? '.' : '\0')) {
            field++;
            continue;
        }
        form += field->offset;
        if (field->members == NULL) {
            return field->is_name ? ffi_read_string(value, path, form, sizeof(ffi_name))
                                  : ffi_read_int(value, path, (int64_t *)form);
        }
        rest += length + 1;
        field = field->members;
    }
    return FFI_INVALID("the library has no setting %s: it was built from another version of this package", path);
}

static int set_fields(char *form, const ffi_field *fields, ffi_args pairs) {
    for (int32_t i = 0; i < pairs.count; i += 2) {
        ffi_text path;
        FFI_TRY(ffi_read_string(ffi_arg(pairs, i), "a setting's name", path.chars, sizeof path.chars));
        FFI_TRY(set_field(form, fields, path.chars, ffi_arg(pairs, i + 1)));
    }
    return 0;
}

int ffi_bind(ffi_args pairs, const ffi_field *fields, size_t size, TVMFFISafeCallType call, TVMFFIAny *result) {
    char *form = calloc(1, size);
    if (form == NULL) {
        ffi_raise("MemoryError", "no memory for a form");
        return -1;
    }
    if (set_fields(form, fields, pairs) != 0 || TVMFFIFunctionCreate(form, call, free, &result->v_ptr) != 0) {
        free(form);
        return -1;
    }
    result->type_index = kTVMFFIFunction;
    return 0;
}
