#include "tensor.h"

#include <inttypes.h>
#include <string.h>

typedef struct dtype_row {
    const char *name;
    DLDataType dtype;
} dtype_row;

static const dtype_row DTYPES[] = {
    [SMM_TYPE_F32] = {"float32", {kDLFloat, 32, 1}},
    [SMM_TYPE_F16] = {"float16", {kDLFloat, 16, 1}},
    [SMM_TYPE_BF16] = {"bfloat16", {kDLBfloat, 16, 1}},
    [SMM_TYPE_E4M3] = {"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    [SMM_TYPE_E5M2] = {"float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    [SMM_TYPE_E2M1] = {"float4_e2m1fn_x2", {kDLFloat4_e2m1fn, 4, 2}},
    [SMM_TYPE_E8M0] = {"float8_e8m0fnu", {kDLFloat8_e8m0fnu, 8, 1}},
    [SMM_TYPE_I8] = {"int8", {kDLInt, 8, 1}},
    [SMM_TYPE_I4] = {"uint8", {kDLUInt, 8, 1}},
};

static bool same_dtype(DLDataType a, DLDataType b) {
    return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

static int64_t element_bytes(const ffi_tensor *tensor) {
    return (int64_t)tensor->dtype.bits * tensor->dtype.lanes / 8;
}

static ffi_text dtype_text(DLDataType dtype) {
    ffi_text text = {"unknown"};
    TVMFFIAny name = {0};
    if (TVMFFIDataTypeToString(&dtype, &name) == 0) {
        (void)ffi_read_string(&name, "dtype", text.chars, sizeof text.chars);
        ffi_release(&name);
    }
    return text;
}

static ffi_text device_text(DLDevice device) {
    ffi_text text = {"cpu"};
    if (device.device_type != kDLCPU) {
        text = (ffi_text){"cuda"};
        ffi_append(&text, ":%d", device.device_id);
    }
    return text;
}

ffi_text ffi_tuple_text(const int64_t *values, int32_t count) {
    ffi_text text = {"("};
    for (int32_t i = 0; i < count; i++) {
        ffi_append(&text, "%s%" PRId64, i > 0 ? ", " : "", values[i]);
    }
    ffi_append(&text, count == 1 ? ",)" : ")");
    return text;
}

ffi_text ffi_shape_text(const ffi_tensor *tensor) {
    return ffi_tuple_text(tensor->shape, tensor->rank);
}

ffi_text ffi_matrix_text(const ffi_matrix *matrix, ffi_axes axes, bool grouped) {
    const bool swapped = axes == FFI_AXES_COLUMNS_FIRST;
    const int64_t sizes[] = {matrix->groups.size, swapped ? matrix->columns.size : matrix->rows.size,
                             swapped ? matrix->rows.size : matrix->columns.size, matrix->groups.size};
    return ffi_tuple_text(sizes + (!grouped || axes == FFI_AXES_GROUPS_LAST), 2 + grouped);
}

static int read_device(const DLTensor *source, ffi_tensor *tensor) {
    switch (source->device.device_type) {
        case kDLCPU:
        case kDLCUDAHost:
            tensor->device = (DLDevice){kDLCPU, 0};
            return 0;
        case kDLCUDA:
        case kDLCUDAManaged:
            tensor->device = (DLDevice){kDLCUDA, source->device.device_id};
            return 0;
        default:
            return FFI_INVALID("%s is on a device of DLPack type %d but must be on the CPU or a CUDA device",
                               tensor->name, (int)source->device.device_type);
    }
}

int ffi_read_tensor(const TVMFFIAny *value, const char *name, ffi_tensor *tensor) {
    tensor->name = name;
    tensor->present = value->type_index != kTVMFFINone;
    tensor->data = NULL;
    tensor->rank = 0;
    if (!tensor->present) {
        return 0;
    }
    if (value->type_index != kTVMFFITensor && value->type_index != kTVMFFIDLTensorPtr) {
        return FFI_INVALID("%s must be a tensor", name);
    }
    const DLTensor *source = value->type_index == kTVMFFITensor ? (const void *)(value->v_obj + 1) : value->v_ptr;
    if (source->ndim > FFI_MAX_RANK) {
        return FFI_INVALID("%s has %d axes but may have at most %d", name, source->ndim, FFI_MAX_RANK);
    }
    tensor->data = source->data != NULL ? (char *)source->data + source->byte_offset : NULL;
    tensor->dtype = source->dtype;
    tensor->rank = source->ndim;
    int64_t packed = 1;
    for (int32_t i = source->ndim - 1; i >= 0; i--) {
        tensor->shape[i] = source->shape[i];
        tensor->strides[i] = source->strides != NULL ? source->strides[i] : packed;
        if (tensor->strides[i] < 0) {
            return FFI_INVALID("%s has stride %" PRId64 " but strides must not be negative", name, tensor->strides[i]);
        }
        if (__builtin_mul_overflow(packed, source->shape[i], &packed)) {
            return FFI_INVALID("%s has shape %s but must have fewer than 2^63 elements", name,
                               ffi_tuple_text(source->shape, source->ndim).chars);
        }
    }
    return read_device(source, tensor);
}

int ffi_require(const ffi_tensor *tensor) {
    return tensor->present ? 0 : FFI_INVALID("%s is None but must be a tensor", tensor->name);
}

int ffi_check_device(const ffi_tensor *tensor, const ffi_tensor *first) {
    if (tensor->present && (tensor->device.device_type != first->device.device_type ||
                            tensor->device.device_id != first->device.device_id)) {
        return FFI_INVALID("%s is on %s but must be on the device of %s (%s)", tensor->name,
                           device_text(tensor->device).chars, first->name, device_text(first->device).chars);
    }
    return 0;
}

int ffi_read_type(const ffi_tensor *tensor, const ffi_types *types, smm_type *type) {
    FFI_TRY(ffi_require(tensor));
    const bool integer = tensor->dtype.code == kDLInt || tensor->dtype.code == kDLUInt;
    if (types->bytes != SMM_TYPE_NONE && element_bytes(tensor) == 1 && (integer || types->recast)) {
        *type = (smm_type)types->bytes;
        return 0;
    }
    for (size_t i = 1; i < FFI_COUNT(DTYPES); i++) {
        if ((types->allowed & FFI_TYPE_BIT(i)) && same_dtype(tensor->dtype, DTYPES[i].dtype)) {
            *type = (smm_type)i;
            return 0;
        }
    }
    ffi_text choices = {""};
    for (size_t i = 1; i < FFI_COUNT(DTYPES); i++) {
        if (types->allowed & FFI_TYPE_BIT(i)) {
            ffi_append(&choices, "%s%s", choices.chars[0] ? " or " : "", DTYPES[i].name);
        }
    }
    return FFI_INVALID("%s has dtype %s but must be %s%s", tensor->name, dtype_text(tensor->dtype).chars, choices.chars,
                       types->bytes != SMM_TYPE_NONE ? " or uint8" : "");
}

static ffi_axis axis_of(const ffi_tensor *tensor, int32_t index) {
    return (ffi_axis){tensor->shape[index], tensor->strides[index]};
}

static int fold_rows(const ffi_tensor *tensor, ffi_matrix *matrix) {
    if (tensor->rank == 0) {
        return FFI_INVALID("%s has shape () but must have at least 1 axis", tensor->name);
    }
    matrix->columns = axis_of(tensor, tensor->rank - 1);
    matrix->rows = (ffi_axis){1, matrix->columns.size * matrix->columns.stride};
    for (int32_t i = tensor->rank - 2; i >= 0; i--) {
        if (matrix->rows.size == 1 && tensor->shape[i] != 1) {
            matrix->rows.stride = tensor->strides[i];
        } else if (tensor->shape[i] > 1 && tensor->strides[i] != matrix->rows.size * matrix->rows.stride &&
                   ffi_element_count(tensor) > 0) {
            return FFI_INVALID("%s has shape %s and strides %s but its rows must be evenly spaced", tensor->name,
                               ffi_shape_text(tensor).chars, ffi_tuple_text(tensor->strides, tensor->rank).chars);
        }
        matrix->rows.size *= tensor->shape[i];
    }
    return 0;
}

int ffi_read_matrix(const ffi_tensor *tensor, ffi_axes axes, bool grouped, ffi_matrix *matrix) {
    matrix->groups = (ffi_axis){1, 0};
    if (axes == FFI_AXES_FOLDED && !grouped) {
        return fold_rows(tensor, matrix);
    }
    if (tensor->rank != 2 + grouped) {
        return FFI_INVALID("%s has shape %s but must have %d axes", tensor->name, ffi_shape_text(tensor).chars,
                           2 + grouped);
    }
    const int32_t first = grouped && axes != FFI_AXES_GROUPS_LAST;
    const int32_t swapped = axes == FFI_AXES_COLUMNS_FIRST;
    matrix->rows = axis_of(tensor, first + swapped);
    matrix->columns = axis_of(tensor, first + 1 - swapped);
    if (grouped) {
        matrix->groups = axis_of(tensor, first ? 0 : 2);
    }
    return 0;
}

int ffi_matrix_strides(const ffi_tensor *tensor, const ffi_matrix *matrix, int64_t *row_stride, int64_t *column_stride,
                       int64_t *group_stride) {
    *row_stride = matrix->rows.stride;
    *column_stride = matrix->columns.stride;
    *group_stride = matrix->groups.stride;
    if (*row_stride != 0 || *column_stride != 0 || *group_stride != 0) {
        return 0;
    }
    // An axis that is never stepped along can carry the stride that says "not packed".
    if (matrix->columns.size <= 1) {
        *column_stride = 1;
    } else if (matrix->rows.size <= 1) {
        *row_stride = 1;
    } else if (matrix->groups.size <= 1) {
        *group_stride = 1;
    } else {
        return FFI_INVALID("%s has strides (0, 0, 0) but one of them must be positive", tensor->name);
    }
    return 0;
}

int ffi_unpack_nibbles(const ffi_tensor *tensor, ffi_matrix *matrix) {
    if (matrix->columns.stride != 1 && matrix->columns.size > 1 && ffi_element_count(tensor) > 0) {
        return FFI_INVALID("%s has strides %s but 4-bit data must have stride 1 along K", tensor->name,
                           ffi_tuple_text(tensor->strides, tensor->rank).chars);
    }
    matrix->columns = (ffi_axis){2 * matrix->columns.size, 1};
    matrix->rows.stride *= 2;
    matrix->groups.stride *= 2;
    return 0;
}

int ffi_check_counts(const ffi_tensor *tensor, int64_t length, const char *rule) {
    FFI_TRY(ffi_require(tensor));
    if (!same_dtype(tensor->dtype, (DLDataType){kDLInt, 32, 1})) {
        return FFI_INVALID("%s has dtype %s but must be int32", tensor->name, dtype_text(tensor->dtype).chars);
    }
    if (tensor->rank != 1 || tensor->shape[0] != length) {
        return FFI_INVALID("%s has shape %s but must have shape (%" PRId64 ",): %s", tensor->name,
                           ffi_shape_text(tensor).chars, length, rule);
    }
    if (length > 1 && tensor->strides[0] != 1) {
        return FFI_INVALID("%s has stride %" PRId64 " but must be contiguous", tensor->name, tensor->strides[0]);
    }
    return 0;
}

int64_t ffi_element_count(const ffi_tensor *tensor) {
    int64_t count = 1;
    for (int32_t i = tensor->rank - 1; i >= 0; i--) {
        count *= tensor->shape[i];
    }
    return count;
}

int64_t ffi_span_bytes(const ffi_tensor *tensor) {
    if (!tensor->present || ffi_element_count(tensor) == 0) {
        return 0;
    }
    int64_t last = 0;
    for (int32_t i = 0; i < tensor->rank; i++) {
        last += (tensor->shape[i] - 1) * tensor->strides[i];
    }
    return (last + 1) * element_bytes(tensor);
}

int ffi_check_buffer(const ffi_tensor *tensor, size_t bytes, const char *purpose) {
    const int64_t held = ffi_element_count(tensor) * element_bytes(tensor);
    if ((size_t)held < bytes) {
        return FFI_INVALID("%s holds %" PRId64 " bytes but %s needs %zu", tensor->name, held, purpose, bytes);
    }
    if (ffi_span_bytes(tensor) != held) {
        return FFI_INVALID("%s has shape %s and strides %s but %s needs memory without gaps", tensor->name,
                           ffi_shape_text(tensor).chars, ffi_tuple_text(tensor->strides, tensor->rank).chars, purpose);
    }
    return 0;
}

int32_t ffi_alignment(const ffi_tensor *tensor) {
    return 1 << __builtin_ctzll((uintptr_t)tensor->data | 16U);
}

/// retype(tensor, dtype): the same memory under another dtype of the same width, for what NumPy cannot export.
static int retype(ffi_args args, TVMFFIAny *result) {
    const TVMFFIAny *source = ffi_arg(args, 0);
    ffi_text name;
    FFI_TRY(ffi_read_string(ffi_arg(args, 1), "dtype", name.chars, sizeof name.chars));
    if (source->type_index != kTVMFFITensor) {
        return FFI_INVALID("tensor must be a tensor");
    }
    DLTensor view = *(const DLTensor *)(source->v_obj + 1);
    for (size_t i = 1; i < FFI_COUNT(DTYPES); i++) {
        const DLDataType dtype = DTYPES[i].dtype;
        if (strcmp(name.chars, DTYPES[i].name) == 0 && dtype.bits * dtype.lanes == view.dtype.bits) {
            view.dtype = dtype;
            FFI_TRY(TVMFFITensorCreateUnsafeView(source->v_obj, &view, &result->v_ptr));
            result->type_index = kTVMFFITensor;
            return 0;
        }
    }
    return FFI_INVALID("an array has dtype %s, which scalemm does not know", name.chars);
}
FFI_EXPORT(retype)
