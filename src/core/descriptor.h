// Validation of a whole product.
#ifndef SMM_CORE_DESCRIPTOR_H
#define SMM_CORE_DESCRIPTOR_H

#include "core/operand.h"

typedef struct smm_gemm_footprints {
    smm_operand_footprints a;
    smm_operand_footprints b;
    smm_footprint counts;
    smm_footprint alpha;
    smm_footprint bias;
    smm_footprint c;
    smm_footprint output_scale;
    smm_footprint d;
    smm_footprint d_scales;
} smm_gemm_footprints;

/// Checks the caller's descriptor and copies it to `desc` with its defaults spelled out.
smm_status smm_gemm_resolve(const smm_gemm_desc *given, smm_gemm_desc *desc, smm_gemm_footprints *footprints);

/// The same for its sizes and its B alone, which is taken as plain whatever `b_packing` says.
smm_status smm_gemm_resolve_plain_b(const smm_gemm_desc *given, smm_gemm_desc *desc,
                                    smm_operand_footprints *footprints);

#endif
