// The one body behind every GEMM of the Python package and of the TVM module.
#ifndef SMM_FFI_GEMM_H
#define SMM_FFI_GEMM_H

#include "form.h"

/// The arguments of a bound GEMM. Those left off the end are None.
enum {
    FFI_GEMM_WORKSPACE,   ///< See ffi_acquire_workspace().
    FFI_GEMM_OUT_IS_NEW,  ///< True if the output was allocated for this call, and so holds nothing to preserve.
    FFI_GEMM_OUT,
    FFI_GEMM_A,
    FFI_GEMM_B,
    FFI_GEMM_A_SCALES,
    FFI_GEMM_B_SCALES,
    FFI_GEMM_COUNTS,
    FFI_GEMM_ALPHA,
    FFI_GEMM_BIAS,
    FFI_GEMM_C,
    FFI_GEMM_A_GLOBAL_SCALE,
    FFI_GEMM_B_GLOBAL_SCALE,
    FFI_GEMM_OUTPUT_SCALE,
    FFI_GEMM_EXPECTED_ROWS,
    FFI_GEMM_OUT_SCALES,
    FFI_GEMM_B_ZERO_POINTS,
};

/// Checks the arguments against the form and queues the product.
/// @param stream  Points to the stream to use; NULL for the framework's current one.
int ffi_gemm(const ffi_gemm_form *form, ffi_args args, void *const *stream);

#endif
