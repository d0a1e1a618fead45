// A form is all that a Python call fixes ahead of its tensors: what they are called, which types and layouts they may
// have, and what to compute. Python builds each once and binds it to a function that takes tensors alone.
//
// Numbers are all int64_t, so that one table can fill them by name. Those named after an enum hold its values.
#ifndef SMM_FFI_FORM_H
#define SMM_FFI_FORM_H

#include "tensor.h"

typedef char ffi_name[32];

/// How a tensor of strided scales is read.
typedef enum ffi_scale_order {
    FFI_SCALES_K = 0,   ///< ([groups,] row blocks, K blocks)
    FFI_SCALES_MN = 1,  ///< ([groups,] K blocks, row blocks)
    // The rest take either shape, and differ on a square one.
    FFI_SCALES_SQUARE_K = 2,
    FFI_SCALES_SQUARE_MN = 3,
    FFI_SCALES_SQUARE_K_FASTEST = 4,     ///< K is the axis with the smaller stride.
    FFI_SCALES_SQUARE_ROWS_FASTEST = 5,  ///< K is the axis with the larger stride.
    FFI_SCALES_SQUARE_REFUSED = 6,
} ffi_scale_order;

/// All that the bytes of a packed weight do not tell. They come as one uint8 tensor, ([groups,] bytes).
typedef struct ffi_packing {
    int64_t code;  ///< The `b_packing`; 0 for a plain weight.
    int64_t rows;
    int64_t k;
    int64_t scale_type;
    int64_t has_zero_points;
} ffi_packing;

typedef struct ffi_operand_form {
    ffi_name name;
    ffi_types types;
    int64_t axes;
    int64_t row_order;
    ffi_name scale_name;
    ffi_types scale_types;  ///< None allowed: the operand has no scales.
    int64_t scale_layout;
    int64_t scale_order;
    int64_t block_rows;
    int64_t block_k;
    ffi_name global_name;
    int64_t global_scale;
    int64_t cast_type;
    int64_t scale_rule;
    int64_t cast_scale_type;       ///< Of the scales that a cast finds. NONE means F32.
    int64_t has_pooled_scale;      ///< Non-zero: a scale was found from several rows, so no row is batch-invariant.
    int64_t scale_may_be_per_row;  ///< Non-zero: the one scale may also be meant as that of the only row.
    int64_t is_constant;           ///< Non-zero: no work in flight writes it. A packed weight always is.
    ffi_packing packing;
} ffi_operand_form;

typedef struct ffi_gemm_form {
    ffi_operand_form a;
    ffi_operand_form b;
    ffi_name out_name;
    ffi_types out_types;
    int64_t out_axes;
    ffi_name counts_name;
    int64_t grouping;
    int64_t group_alignment;
    int64_t zero_padding;  ///< Non-zero: zero the rows that pad aligned groups.
    int64_t activation;
    int64_t gate_limit_bits;  ///< Those of an f32.
    int64_t sm_limit;
    int64_t computes_global_scale;  ///< Non-zero: the cast of A finds a global scale too.
    int64_t out_scale_block;        ///< Non-zero: the result is quantised, with an f32 scale for this many columns.
    int64_t out_scale_rule;
    int64_t batch_invariant;  ///< Non-zero: whatever the thread's options say.
} ffi_gemm_form;

/// A field that Python can set. A table of them ends with a NULL name.
typedef struct ffi_field {
    const char *name;
    size_t offset;
    bool is_name;
    const struct ffi_field *members;  ///< Of a struct, set as "name.member".
} ffi_field;

#define FFI_NUMBER_FIELD(type, field) \
    { #field, offsetof(type, field), false, NULL }
#define FFI_NAME_FIELD(type, field) \
    { #field, offsetof(type, field), true, NULL }
#define FFI_STRUCT_FIELD(type, field, members) \
    { #field, offsetof(type, field), false, members }

extern const ffi_field FFI_TYPES_FIELDS[];
extern const ffi_field FFI_OPERAND_FIELDS[];

/// Fills a zeroed form of `size` bytes from (name, value, name, value, ...), and returns `call` bound to it.
int ffi_bind(ffi_args pairs, const ffi_field *fields, size_t size, TVMFFISafeCallType call, TVMFFIAny *result);

#endif
