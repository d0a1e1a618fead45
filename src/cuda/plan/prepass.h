// Pre-passes: kernels that rewrite an operand into the workspace, in a form that a main kernel can take.
//
// Planning turns a descriptor into the one that the main kernel sees; running does the same for the buffers.
#ifndef SMM_CUDA_PLAN_PREPASS_H
#define SMM_CUDA_PLAN_PREPASS_H

#include "core/expansion.h"
#include "scalemm.h"

/// Each result is K-major with its rows in order, starts on 128 bytes and has a row stride of a multiple of 128 bytes.
typedef enum smm_prepass_kind {
    SMM_PREPASS_NONE = 0,
    /// Copies the elements. Scales stay where they are, unless the rows were shuffled.
    SMM_PREPASS_REALIGN,
    /// Carries out the operand's `cast_type`. Computed scales go to the workspace, strided.
    SMM_PREPASS_CAST,
    /// For a 16-bit, integer or packed B; an A that smm_prepass_can_dequantize(). Writes each element times its
    /// one-byte block scale, in B's type, or else in bf16, and in order. F32 and global scales stay.
    SMM_PREPASS_DEQUANTIZE,
    /// For the main loop that decodes B in registers; A only. Writes bf16: each element times its one-byte block
    /// scale, which is exact; the global scale stays. Each run of 64 along K is padded with zeros and reordered:
    /// element 16q + 8w + 4h + i (q, i < 4; w, h < 2) moves to 32w + 8i + 2q + h. An f16 run becomes two, 128 in all:
    /// the values cut to bf16, then the remainders (0 for one that is not finite).
    SMM_PREPASS_EXPAND,
    /// The same order for a 16-bit A that keeps its type.
    SMM_PREPASS_REORDER,
    /// Those two, in runs of 32: element 32w + 8q + 4h + i moves to 32w + 8i + 2q + h. The padding is the same.
    SMM_PREPASS_EXPAND_INTERLEAVED,
    SMM_PREPASS_REORDER_INTERLEAVED,
    /// For the main loop that folds B in registers, on Hopper alone; an A that smm_prepass_can_fold(). With K128 for K
    /// rounded up to 128, a row is K128 e4m3 elements (zeros past K), then room for K128 / 16 code bytes. Each row has
    /// a packed f32 scale. The global scale stays, and nothing is written for rows past a mask.
    ///
    /// A folded row's scale is the largest e8m0 scale among its blocks that hold a non-zero, over 2^6 for e2m1, or 1 if
    /// none does. Its elements are shifted to that scale, and its code bytes are not written.
    ///
    /// A row is not folded if a value would move by more than 2^-13 of the largest in its block, if it has a NaN
    /// element or scale, or if its scale would lie outside 2^-60 to 2^60. That may befall a row of no group too. Then
    /// its scale is NaN, its elements have the source's values, and each 16 of them have their block's e8m0 code. That
    /// is 127 for a block past K, and for one of zeros unless its code is NaN. The two bytes of a block of 32 are
    /// equal, wherever K ends.
    SMM_PREPASS_FOLD,
    /// The same, but within each 32 along K, element 8q + 4h + i (q, i < 4; h < 2) moves to 16h + 4q + i. Code bytes
    /// do not move: they count elements in the source's order.
    SMM_PREPASS_FOLD_INTERLEAVED,
    /// For the main loop that widens B to tf32, on Hopper alone; an A with one-byte scales or none. Writes f32 values
    /// that tf32 holds: each element times its scale. The global scale stays. Rows are padded with zeros, and within
    /// each 8 along K, element 2q + h (q < 4; h < 2) moves to 4h + q.
    SMM_PREPASS_WIDEN,
} smm_prepass_kind;

typedef struct smm_prepass {
    smm_prepass_kind kind;
    size_t data_offset;  ///< In the workspace.
    size_t scales_offset;
} smm_prepass;

typedef struct smm_prepasses {
    smm_prepass a;
    smm_prepass b;
    size_t workspace_bytes;  ///< A multiple of 128.
    int32_t launches;
} smm_prepasses;

/// Whether A is quantised, B is 16-bit, integer or packed, and SMM_PREPASS_DEQUANTIZE would write every value exactly.
bool smm_prepass_can_dequantize(const smm_gemm_desc *desc);

/// Whether either fold can run: A is e2m1 or e4m3 with e8m0 scales in blocks of 16 or 32, has no groups along K, and is
/// neither empty nor too large for a sweep.
bool smm_prepass_can_fold(const smm_gemm_desc *desc);

/// What a pre-pass does to `a`, whose elements become `result`, if that is no more than an smm_expansion.
smm_expansion smm_prepass_expansion(const smm_operand *a, smm_prepass_kind kind, smm_type result);

/// As in a plan's description.
const char *smm_prepass_name(smm_prepass_kind kind);

/// `rewritten` is what the main kernel is then to compute.
smm_prepasses smm_prepasses_plan(const smm_gemm_desc *desc, smm_prepass_kind a, smm_prepass_kind b,
                                 smm_gemm_desc *rewritten);

/// Queues the pre-passes, both operands in one launch where it can, and points `args` at their results.
/// `args->workspace` starts on 128 bytes. Call it between smm_cuda_enter() and smm_cuda_leave().
smm_status smm_prepasses_run(const smm_gemm_desc *desc, const smm_prepasses *prepasses, const smm_device *device,
                             smm_gemm_args *args, void *stream);

#endif
