// A module whose grouped_gemm_fp8_run is one of the variants in tvm.c, which PRESET names. That call does not carry its
// scale layout, so each layout needs a module of its own.
#include "value.h"

int PRESET(void *handle, const TVMFFIAny *args, int32_t count, TVMFFIAny *result);

static int grouped_gemm_fp8_run(ffi_args args, TVMFFIAny *result) {
    return PRESET(NULL, args.values, args.count, result);
}
FFI_EXPORT(grouped_gemm_fp8_run)
