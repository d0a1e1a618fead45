// Rewriting an operand of a product into scratch memory: K-major, rows in order, each a multiple of 128 bytes.
#ifndef SMM_CORE_REWRITE_H
#define SMM_CORE_REWRITE_H

#include "core/conversion.h"

enum { SMM_REWRITE_ALIGNMENT = 128 };

typedef struct smm_rewrite {
    smm_conversion elements;
    smm_conversion scales;  ///< Puts shuffled scales in order, before `elements` runs; has no groups if not needed.
    smm_operand result;     ///< Groups that were packed along K are laid out as for SMM_GROUPING_K_SIZES.
    size_t data_bytes;      ///< A multiple of SMM_REWRITE_ALIGNMENT, as is the next.
    size_t scales_bytes;    ///< 0 if the scales stay where they are, or are gone.
    size_t global_scale_offset;  ///< Among those bytes, if the cast computes the global scale.
} smm_rewrite;

/// Describes the rewrite of `operand`, which is `&desc->a` or `&desc->b` of a plan. SMM_CONVERSION_QUANTIZE carries out
/// its `cast_type`.
void smm_rewrite_describe(const smm_gemm_desc *desc, const smm_operand *operand, smm_conversion_kind kind,
                          smm_rewrite *rewrite);

/// Gives the conversions their buffers, then points `operand` at the result.
void smm_rewrite_bind(smm_rewrite *rewrite, const int32_t *counts, void *data, void *scales, smm_operand_args *operand);

#endif
