// Pre-passes: kernels that rewrite an operand into the workspace, in a form that a main kernel can take.
//
// Planning turns a descriptor into the one that the main kernel sees; running does the same for the buffers.
#ifndef SMM_CUDA_PREPASS_H
#define SMM_CUDA_PREPASS_H

#include "scalemm.h"

/// Each result is K-major with its rows in order, starts on 128 bytes and has a row stride of a multiple of 128 bytes.
typedef enum smm_prepass_kind {
    SMM_PREPASS_NONE = 0,
    /// Copies the elements. Scales stay where they are, unless the rows were shuffled.
    SMM_PREPASS_REALIGN,
    /// Carries out the operand's `cast_type`. Computed scales go to the workspace, strided.
    SMM_PREPASS_CAST,
    /// For the main loop that decodes B in registers; A only. Writes bf16: each element times its one-byte block
    /// scale, which is exact; the global scale stays. Each run of 64 along K is padded with zeros and reordered:
    /// element 16q + 8w + 4h + i (q, i < 4; w, h < 2) moves to 32w + 8i + 2q + h. An f16 run becomes two, 128 in all:
    /// the values cut to bf16, then the remainders (0 for one that is not finite).
    SMM_PREPASS_EXPAND,
} smm_prepass_kind;

typedef struct smm_prepass {
    smm_prepass_kind kind;
    size_t data_offset;  ///< In the workspace, after its start is rounded up to 128 bytes.
    size_t scales_offset;
} smm_prepass;

typedef struct smm_prepasses {
    smm_prepass a;
    smm_prepass b;
    smm_gemm_desc rewritten;  ///< What the main kernel is to compute.
    size_t workspace_bytes;   ///< Used from the rounded start; the main kernel's own workspace follows.
    int32_t launches;
} smm_prepasses;

void smm_prepasses_plan(const smm_gemm_desc *desc, smm_prepass_kind a, smm_prepass_kind b, smm_prepasses *prepasses);

/// Queues the pre-passes, both operands in one launch where it can, and points `args` at their results.
/// `args->workspace` is already rounded. Call it between smm_cuda_enter() and smm_cuda_leave().
smm_status smm_prepasses_run(const smm_gemm_desc *desc, const smm_prepasses *prepasses, const smm_device *device,
                             smm_gemm_args *args, void *stream);

#endif
