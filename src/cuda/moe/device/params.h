// What the kernels of a mixture-of-experts layer are told. Plain C, shared by host and device code.
//
// A thread works on a vector: a few neighbouring columns of one row. Vectors are numbered a row at a time, so short
// rows leave no lanes idle.
//
// A product's weights push a kernel's code out of every cache. So a short kernel that follows one `rehearses`: while it
// would only be waiting, it passes once through its code without reading or writing anything.
#ifndef SMM_CUDA_MOE_DEVICE_PARAMS_H
#define SMM_CUDA_MOE_DEVICE_PARAMS_H

#include "core/moe_steps.h"

enum {
    SMM_MOE_GATHER_THREADS = 1024,  ///< At most. A block has at least one for each expert.
    SMM_MOE_THREADS = 256,          ///< The most in a block of any other kernel.
    SMM_MOE_MOVED_COLUMNS = 16,  ///< In a vector that is quantised or expanded. One that is copied has as many bytes.
    SMM_MOE_SUMMED_COLUMNS = 8,  ///< In a vector that is summed or gated.
};

SMM_INLINE bool smm_moe_copies(const smm_moe_move *move) {
    return move->source.type == move->target.type && move->target.expansion == SMM_EXPANSION_NONE;
}

/// The lanes that share a block of scales must be neighbours in one warp, so rows are padded to whole blocks.
SMM_INLINE uint32_t smm_moe_moved_vectors(const smm_moe_move *move) {
    const int64_t columns =
        smm_moe_copies(move) ? smm_type_bytes(move->source.type, move->k) : smm_round_up(move->k, SMM_D_SCALE_BLOCK);
    return (uint32_t)smm_max(smm_ceil_div(columns, SMM_MOE_MOVED_COLUMNS), 1);
}

typedef struct smm_moe_gather_params {
    smm_moe_gather gather;
    uint32_t row_vectors;
    uint32_t row_units;  ///< What a row holds: bytes if it is copied, and otherwise elements.
    uint32_t block_routes;
} smm_moe_gather_params;

typedef struct smm_moe_quantize_params {
    smm_moe_quantize quantize;
    uint32_t row_vectors;
    uint32_t block_rows;  ///< That a block takes at a time; no more than its threads.
    bool rehearses;
} smm_moe_quantize_params;

typedef struct smm_moe_gate_params {
    smm_moe_gate gate;
    uint32_t row_vectors;
} smm_moe_gate_params;

typedef struct smm_moe_sum_params {
    smm_moe_sum sum;
    uint32_t row_vectors;
    uint32_t whole_vectors;  ///< Those of a row that can be stored as vectors.
    bool rehearses;
} smm_moe_sum_params;

#endif
