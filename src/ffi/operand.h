// From an operand's tensors to its descriptor.
#ifndef SMM_FFI_OPERAND_H
#define SMM_FFI_OPERAND_H

#include "form.h"

typedef struct ffi_operand {
    ffi_tensor data;
    ffi_tensor scales;
    ffi_tensor global_scale;
} ffi_operand;

/// Reads three arguments, any of which may be None.
int ffi_read_operand(const ffi_operand_form *form, const TVMFFIAny *data, const TVMFFIAny *scales,
                     const TVMFFIAny *global_scale, ffi_operand *operand);

/// Fills the type, strides and alignment of a zeroed `desc`, and gives the operand's extents in elements.
int ffi_describe_data(const ffi_operand_form *form, const ffi_tensor *data, bool grouped, smm_operand *desc,
                      ffi_matrix *extents);

/// Fills the rest.
int ffi_describe_scales(const ffi_operand_form *form, const ffi_operand *operand, const ffi_matrix *extents,
                        bool grouped, smm_operand *desc);

/// Fills the rest of a product's B, which may be packed, with its zero points. `n`, `k` and `groups` must be set.
int ffi_describe_weight(const ffi_operand_form *form, const ffi_operand *weight, const ffi_tensor *zero_points,
                        const ffi_matrix *extents, bool grouped, smm_gemm_desc *desc);

/// Checks that a tensor has the bytes that the product's `b_packing` spans.
int ffi_check_packed(const ffi_tensor *packed, const smm_gemm_desc *desc);

/// Fills the cast that the form asks for, and the type and blocks of any scales that it finds.
void ffi_describe_cast(const ffi_operand_form *form, smm_operand *desc);

/// Fills the bias of a product whose `n` and `groups` are set.
int ffi_describe_bias(const ffi_tensor *bias, smm_gemm_desc *desc);

/// Describes the zero points, if they are present, of an operand that has been described.
int ffi_describe_zero_points(const ffi_tensor *zero_points, const smm_operand *operand, int64_t groups, int64_t rows,
                             int64_t k, smm_matrix *desc);

/// Checks that tiled scales, whose shape means nothing, hold the `bytes` that their layout spans.
int ffi_check_tiled_scales(const ffi_operand *operand, const smm_operand *desc, size_t bytes);

/// The bytes that tiled scales span, for a layout that does not depend on offsets.
size_t ffi_tiled_bytes(const smm_scales *scales, const ffi_matrix *extents);

static inline smm_operand_args ffi_operand_args(const ffi_operand *operand) {
    return (smm_operand_args){operand->data.data, operand->scales.data, (const float *)operand->global_scale.data};
}

/// Checks for one f32, or a contiguous vector with one for each of `groups`.
int ffi_check_factors(const ffi_tensor *tensor, int64_t groups);

#endif
