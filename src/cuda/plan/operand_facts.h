// What the families ask about an operand's alignment and scales, worked out once.
#ifndef SMM_CUDA_PLAN_OPERAND_FACTS_H
#define SMM_CUDA_PLAN_OPERAND_FACTS_H

#include "core/formats.h"

enum {
    SMM_CHUNK_BYTES = 16,  ///< What one cp.async copies.
    SMM_SCALE_STEP = 128,  ///< The K for which a main loop applies one f32 scale.
};

/// The longest K of any kernel but the general one. It keeps byte offsets along a row within 31 bits.
#define SMM_LONGEST_TUNED_K (INT64_C(1) << 28)

typedef struct smm_operand_facts {
    bool has_aligned_rows;  ///< K is contiguous, and rows start on whole chunks that lie under 4 GiB apart.
    bool has_step_scales;   ///< None, or f32 ones that cover SMM_SCALE_STEP or all of K.
    bool has_byte_scales;   ///< e4m3 or e8m0.
    bool has_scale_runs;    ///< Those, for each 16 or 32, and a row's lie in runs of four that words can copy.
    bool has_scale_words;   ///< That, for single rows, and each run is an aligned word.
    bool expands_exactly;   ///< SMM_PREPASS_EXPAND would lose nothing, and leave no block scales.
} smm_operand_facts;

smm_operand_facts smm_operand_facts_of(const smm_operand *operand, int64_t k);

#endif
