// From a product to the arguments of its epilogue.
#ifndef SMM_CUDA_PLAN_EPILOGUE_H
#define SMM_CUDA_PLAN_EPILOGUE_H

#include "cuda/device/problem.h"

/// f32 scales that cover all of K, and have been taken out of the main loop. The type is NONE where there are none.
typedef struct smm_deferred_scales {
    smm_broadcast a;
    smm_broadcast b;
} smm_deferred_scales;

/// Takes such scales out of `desc`. In batch-invariant mode their route does not depend on m.
smm_deferred_scales smm_defer_scales(smm_gemm_desc *desc);

/// What an epilogue reads besides its sums and the factors of a whole group.
typedef struct smm_epilogue_needs {
    bool row_scales;
    bool column_inputs;  ///< Scales for columns, or a bias that is the same in all rows.
    bool more;           ///< Any other alpha or bias, C, or an output scale.
} smm_epilogue_needs;

smm_epilogue_needs smm_epilogue_needs_of(const smm_gemm_desc *desc, const smm_deferred_scales *deferred);

smm_epilogue_input smm_epilogue_input_of(const smm_broadcast *layout, const void *data);

smm_epilogue smm_epilogue_of(const smm_gemm_desc *desc, const smm_deferred_scales *deferred, const smm_gemm_args *args);

#endif
