// DLPack tensors, read into the terms of scalemm.h.
#ifndef SMM_FFI_TENSOR_H
#define SMM_FFI_TENSOR_H

#include "value.h"

enum { FFI_MAX_RANK = 8 };

/// An argument. Shape and strides count what DLPack counts, so bytes for 4-bit types.
typedef struct ffi_tensor {
    const char *name;  ///< As the caller knows it.
    bool present;      ///< False for None.
    char *data;
    DLDevice device;
    DLDataType dtype;
    int32_t rank;
    int64_t shape[FFI_MAX_RANK];
    int64_t strides[FFI_MAX_RANK];
} ffi_tensor;

/// The element types that an argument may have.
typedef struct ffi_types {
    int64_t allowed;  ///< A bit for each smm_type.
    int64_t bytes;    ///< The smm_type that one-byte integers stand for; NONE refuses them.
    int64_t recast;   ///< Non-zero: every one-byte dtype stands for `bytes`.
} ffi_types;

#define FFI_TYPE_BIT(type) (INT64_C(1) << (type))
#define FFI_FP8_TYPES (FFI_TYPE_BIT(SMM_TYPE_E4M3) | FFI_TYPE_BIT(SMM_TYPE_E5M2))
#define FFI_WIDE_TYPES (FFI_TYPE_BIT(SMM_TYPE_F32) | FFI_TYPE_BIT(SMM_TYPE_F16) | FFI_TYPE_BIT(SMM_TYPE_BF16))

/// Which axis of a tensor is which.
typedef enum ffi_axes {
    FFI_AXES_ROWS_FIRST = 0,     ///< ([groups,] rows, columns)
    FFI_AXES_COLUMNS_FIRST = 1,  ///< ([groups,] columns, rows)
    FFI_AXES_GROUPS_LAST = 2,    ///< (rows, columns, groups)
    FFI_AXES_FOLDED = 3,         ///< (..., columns): all the leading axes together are the rows.
} ffi_axes;

typedef struct ffi_axis {
    int64_t size;
    int64_t stride;
} ffi_axis;

typedef struct ffi_matrix {
    ffi_axis groups;
    ffi_axis rows;
    ffi_axis columns;
} ffi_matrix;

/// Reads a tensor or None.
int ffi_read_tensor(const TVMFFIAny *value, const char *name, ffi_tensor *tensor);

int ffi_require(const ffi_tensor *tensor);

/// Checks that a tensor, if present, is on the device of `first`.
int ffi_check_device(const ffi_tensor *tensor, const ffi_tensor *first);

int ffi_read_type(const ffi_tensor *tensor, const ffi_types *types, smm_type *type);

/// Reads a tensor of rank 3 if `grouped`, and otherwise of rank 2 (or any, if folded) as one group.
int ffi_read_matrix(const ffi_tensor *tensor, ffi_axes axes, bool grouped, ffi_matrix *matrix);

/// The strides of scalemm.h for a matrix, where all zeros would mean "packed" and not "repeated".
int ffi_matrix_strides(const ffi_tensor *tensor, const ffi_matrix *matrix, int64_t *row_stride, int64_t *column_stride,
                       int64_t *group_stride);

/// Reads a 4-bit type's byte counts as element counts.
int ffi_unpack_nibbles(const ffi_tensor *tensor, ffi_matrix *matrix);

/// Checks a contiguous int32 vector of `length` entries; `rule` says why that many.
int ffi_check_counts(const ffi_tensor *tensor, int64_t length, const char *rule);

/// Checks a tensor whose shape means nothing: it must fill at least `bytes` of memory with no gaps.
int ffi_check_buffer(const ffi_tensor *tensor, size_t bytes, const char *purpose);

int64_t ffi_element_count(const ffi_tensor *tensor);

/// The bytes from a tensor's first element to the end of its last.
int64_t ffi_span_bytes(const ffi_tensor *tensor);

/// The largest power of two, up to 16, that divides the address.
int32_t ffi_alignment(const ffi_tensor *tensor);

ffi_text ffi_tuple_text(const int64_t *values, int32_t count);
ffi_text ffi_shape_text(const ffi_tensor *tensor);

/// The shape that a tensor with these axes has when it holds `matrix`.
ffi_text ffi_matrix_text(const ffi_matrix *matrix, ffi_axes axes, bool grouped);

#endif
