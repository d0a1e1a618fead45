// The forms in which a GPU kernel with 16-bit arithmetic reads its A. Plain C, shared by host and device code.
#ifndef SMM_CORE_EXPANSION_H
#define SMM_CORE_EXPANSION_H

/// An expanded row holds 16-bit values, which are bf16 for FP8 codes, in whole runs of SMM_EXPAND_RUN that are padded
/// with zeros. Rows lie back to back, from an address on 128 bytes. Scales are not applied. cuda/plan/prepass.h has the
/// orders.
typedef enum smm_expansion {
    SMM_EXPANSION_NONE,
    SMM_EXPANSION_IN_RUNS,      ///< As by SMM_PREPASS_REORDER.
    SMM_EXPANSION_INTERLEAVED,  ///< As by SMM_PREPASS_REORDER_INTERLEAVED.
    SMM_EXPANSION_IN_ORDER,     ///< As by SMM_PREPASS_DEQUANTIZE, of FP8 codes.
} smm_expansion;

#endif
