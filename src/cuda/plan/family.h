// What a family of GPU kernels tells the planner. It chooses nothing, and knows nothing of forcing.
#ifndef SMM_CUDA_PLAN_FAMILY_H
#define SMM_CUDA_PLAN_FAMILY_H

#include "core/features.h"
#include "core/moe_choices.h"
#include "cuda/device/problem.h"
#include "cuda/driver.h"
#include "cuda/plan/epilogue.h"
#include "cuda/plan/forcing.h"
#include "cuda/plan/operand_facts.h"
#include "cuda/plan/prepass.h"

enum { SMM_HOPPER_CAPABILITY = 90, SMM_MOST_CANDIDATES = 64 };

/// Families that count an SM's clocks predict for 2 GHz.
#define SMM_NANOSECONDS_PER_CLOCK 0.5

/// What the scheduler, the epilogue and the pre-passes do for every kernel.
#define SMM_FEATURES_OF_SHARED_CODE                                                         \
    (SMM_FEATURES_OF_EPILOGUE | SMM_FEATURES_OF_ROW_GROUPS | SMM_FEATURE_ZERO_UNUSED_ROWS | \
     SMM_FEATURE_ZERO_ROWS_AFTER_RUNS | SMM_FEATURE_B_SHUFFLED)

#define SMM_FEATURES_OF_F32_SCALES \
    (SMM_A_SCALE_TYPES(SMM_TYPE_BIT(SMM_TYPE_F32)) | SMM_B_SCALE_TYPES(SMM_TYPE_BIT(SMM_TYPE_F32)))

#define SMM_FEATURES_OF_PLAIN_FP8 (SMM_A_TYPES(SMM_TYPES_FP8) | SMM_B_TYPES(SMM_TYPES_FP8) | SMM_FEATURES_OF_F32_SCALES)

/// An A that a pre-pass makes 16-bit, and the layouts of one-byte scales.
#define SMM_FEATURES_OF_EXPANDED_A                                                                    \
    (SMM_A_TYPES(SMM_TYPES_16_BIT | SMM_TYPES_QUANTIZED) | SMM_A_SCALE_TYPES(SMM_TYPES_BYTE_SCALES) | \
     SMM_FEATURES_OF_TILED_SCALES)

/// With scales that the epilogue or SMM_PREPASS_DEQUANTIZE takes out of the way.
#define SMM_FEATURES_OF_16_BIT (SMM_FEATURES_OF_EXPANDED_A | SMM_B_TYPES(SMM_TYPES_16_BIT) | SMM_FEATURES_OF_F32_SCALES)

/// What the rows of all tables have in common.
typedef struct smm_kernel_row {
    const char *name;
    int32_t tile_m;
    int32_t tile_n;
    int32_t tile_k;
    /// All that it and its route support; it is asked about no other product. The planner makes any cast that is not
    /// listed here, and offers the result.
    smm_features features;
    bool sums_in_fp8;     ///< On the FP8 tensor cores.
    bool can_route;       ///< It takes products that read the router's choices.
    bool is_for_routing;  ///< It is offered no other product, unless that forces it by its whole name.
    bool gathers;         ///< It takes those with SMM_ROUTING_GATHERED, and no others.
} smm_kernel_row;

/// A product on a card: as it is offered to a kernel, or as a route leaves it.
typedef struct smm_product {
    smm_gemm_desc desc;
    smm_operand_facts a;
    smm_operand_facts b;
    smm_deferred_scales deferred;
    smm_routing routing;
    const smm_device *device;
    int32_t sms;  ///< That it may use.
} smm_product;

/// What must happen to a product before a kernel can take it.
typedef struct smm_route {
    smm_prepass_kind a;
    smm_prepass_kind b;
    bool defers_scales;  ///< Those that cover all of K go to the epilogue, where they can.
    int32_t rank;        ///< Within a family the lowest rank wins, whatever the times.
} smm_route;

/// A way to launch a kernel.
typedef struct smm_candidate {
    smm_settings settings;
    int32_t blocks;
    int32_t helpers;         ///< The family's own launches besides the main one,
    size_t workspace_bytes;  ///< and its own workspace.
    double nanoseconds;      ///< Predicted.
} smm_candidate;

/// All that a family needs to queue the kernel that was chosen. The pre-passes are queued, and the context is current.
typedef struct smm_call {
    const smm_product *product;  ///< As the route leaves it.
    const smm_route *route;
    const smm_candidate *launch;
    smm_gemm_args args;     ///< They follow the route. The workspace is the family's own, on 128 bytes.
    smm_schedule schedule;  ///< But for `column_tiles` and `band`.
    smm_epilogue epilogue;
    const smm_moe_choices *choices;  ///< With a routing.
    void *stream;
} smm_call;

/// `index` is that of a kernel in the family's table.
typedef struct smm_family {
    int32_t kernel_count;
    smm_kernel_row (*row)(int32_t index);
    /// Fills `route`, which starts as zeros, or returns false if the kernel cannot take the product.
    bool (*route)(int32_t index, const smm_product *given, smm_route *route);
    /// Lists the kernel's legal launches for the product that its route leaves, and returns their count.
    int (*list)(int32_t index, const smm_product *product, smm_candidate candidates[SMM_MOST_CANDIDATES]);
    smm_status (*run)(int32_t index, const smm_call *call);
} smm_family;

extern const smm_family smm_stream_family;
extern const smm_family smm_hopper_family;
extern const smm_family smm_portable_family;

/// The rows that a group is likely to have.
static inline int64_t smm_likely_rows(const smm_gemm_desc *desc) {
    if (desc->expected_rows != 0 && !smm_grouping_is_static(desc->grouping)) {
        return desc->expected_rows;
    }
    return smm_d_has_group_axis(desc->grouping) ? desc->m : smm_ceil_div(desc->m, smm_max(desc->groups, 1));
}

/// The K of an average group.
static inline int64_t smm_likely_k(const smm_gemm_desc *desc) {
    return smm_groups_along_k(desc->grouping) ? desc->k / smm_max(desc->groups, 1) : desc->k;
}

/// Whether a tuned kernel's steps fit K, and any groups along it.
static inline bool smm_k_suits_steps(const smm_gemm_desc *desc) {
    return desc->k <= SMM_LONGEST_TUNED_K &&
           (!smm_groups_along_k(desc->grouping) || desc->group_alignment % SMM_SCALE_STEP == 0);
}

/// Whether several blocks may share a tile's K. That changes the order of sums, and needs the count of tiles.
static inline bool smm_may_split_k(const smm_gemm_desc *desc) {
    return smm_grouping_is_static(desc->grouping) && !desc->batch_invariant;
}

/// The whole rounds in which `workers` get through `work`; at least one.
static inline double smm_rounds(double work, int32_t workers) {
    return work > workers ? (double)(int64_t)((work < 1e15 ? work - 1 : 1e15) / workers) + 1 : 1;
}

#endif
