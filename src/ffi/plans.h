// Each thread's options, and the plans it has made.
#ifndef SMM_FFI_PLANS_H
#define SMM_FFI_PLANS_H

#include "value.h"

typedef struct ffi_plan {
    const smm_plan *plan;  ///< Valid until the thread next asks for one.
    smm_plan_info info;
    bool dry_run;  ///< The caller only wants to know the plan.
} ffi_plan;

int ffi_query_device(DLDevice where, smm_device *device);

/// The thread's limit on SMs; 0 for none.
int32_t ffi_sm_limit(void);

bool ffi_is_batch_invariant(void);

/// The stream on which the caller's framework is working.
void *ffi_current_stream(DLDevice where);

/// Applies the thread's other options to `desc`, whose padding must be zeroed, and finds or makes its plan.
int ffi_find_plan(smm_gemm_desc *desc, DLDevice where, ffi_plan *plan);

/// All the descriptors of a mixture-of-experts layer. Padding must be zeroed, and so must the pointers of `desc`.
typedef struct ffi_layer {
    smm_gemm_desc gate_up;
    smm_gemm_desc up;  ///< Its `size` is 0 if there is none.
    smm_gemm_desc down;
    smm_moe_desc desc;
} ffi_layer;

/// As ffi_find_plan().
int ffi_find_layer_plan(ffi_layer *layer, DLDevice where, ffi_plan *plan);

/// smm_moe_workspace_bound() under the thread's options.
int ffi_bound_layer_workspace(ffi_layer *layer, DLDevice where, size_t *bytes);

/// Tells the thread's observer, if it has one, of a plan that is about to run.
int ffi_report_plan(const ffi_plan *plan, const smm_gemm_desc *desc);

#endif
