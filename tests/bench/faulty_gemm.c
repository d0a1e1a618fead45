// Stands between scalemm-bench and smm_gemm() on the CPU, and flips bits of one bf16 element of the result.
// The environment names the element (FAULT_INDEX) and the bits (FAULT_BITS).
#include <stdlib.h>

#include "scalemm.h"

static long setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 0) : 0;
}

// The linker's --wrap option fixes these symbols.
smm_status real_gemm(const smm_plan *plan, const smm_gemm_args *args, void *stream) __asm__("__real_smm_gemm");
smm_status faulty_gemm(const smm_plan *plan, const smm_gemm_args *args, void *stream) __asm__("__wrap_smm_gemm");

smm_status faulty_gemm(const smm_plan *plan, const smm_gemm_args *args, void *stream) {
    smm_status status = real_gemm(plan, args, stream);
    ((uint16_t *)args->d)[setting("FAULT_INDEX")] ^= (uint16_t)setting("FAULT_BITS");
    return status;
}
