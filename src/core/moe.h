// A mixture-of-experts layer: its checked description, and its plan.
//
// The plan holds ordinary plans of grouped products, and the steps of core/moe_steps.h that stand around them.
#ifndef SMM_CORE_MOE_H
#define SMM_CORE_MOE_H

#include "core/backend.h"
#include "core/descriptor.h"
#include "core/moe_steps.h"

typedef enum smm_moe_part { SMM_MOE_GATE_UP, SMM_MOE_UP, SMM_MOE_DOWN, SMM_MOE_PARTS } smm_moe_part;

extern const char *const smm_moe_part_names[SMM_MOE_PARTS];

/// One of the caller's products, grouped by offsets, and with the options that hold for the whole layer.
typedef struct smm_moe_product {
    smm_gemm_desc given;
    smm_gemm_desc resolved;  ///< With its defaults spelled out.
    smm_gemm_footprints footprints;
} smm_moe_product;

typedef struct smm_moe_layer {
    smm_moe_desc desc;  ///< Its pointers are not kept.
    bool has_up;
    smm_moe_product products[SMM_MOE_PARTS];
} smm_moe_layer;

smm_status smm_moe_resolve(const smm_moe_desc *desc, smm_moe_layer *layer);

/// Returns `status`, after putting the product's name before the reason for a failure.
smm_status smm_moe_blame(smm_moe_part part, smm_status status);

/// A matrix in the workspace.
typedef struct smm_moe_buffer {
    size_t offset;
    int64_t row_bytes;  ///< 0 if there is none.
    smm_type type;
    smm_expansion expansion;  ///< That the step which writes it makes.
} smm_moe_buffer;

/// The rows that a product reads as its A.
typedef struct smm_moe_input {
    smm_moe_buffer data;
    smm_moe_buffer scales;
    int32_t scale_count;  ///< In a row.
    smm_scale_rule rule;  ///< Of a step that quantises them.
    bool is_gathered;     ///< By the product. `data` then has a row for each token, or none if that reads the caller's.
    bool needs_zeros;     ///< In the rows of no route, which could otherwise affect others.
} smm_moe_input;

/// The plans and the workspace for slices of up to some count of tokens.
typedef struct smm_moe_schedule {
    smm_plan *plans[SMM_MOE_PARTS];
    int32_t rows;
    bool may_read_tokens;   ///< The first product, where the caller has them.
    bool is_routed;         ///< The products read the choices themselves, so nothing is gathered.
    bool quantizes_hidden;  ///< In a step of its own, which also runs just to expand them.
    bool sum_scales_rows;   ///< The second product leaves the scales of its input to the sum.
    smm_moe_input tokens;
    smm_moe_input hidden;
    smm_moe_buffer activated;  ///< The first product's D. It lies on `hidden.data` if their rows are as long.
    smm_moe_buffer partners;
    smm_moe_buffer results;
    size_t offsets;
    size_t routes;
    size_t row_tokens;
    size_t row_weights;
    size_t scratch[SMM_MOE_PARTS];  ///< The products' own workspaces.
    size_t workspace_bytes;
} smm_moe_schedule;

/// Whether one scale covers all of a resolved descriptor's A.
static inline bool smm_moe_has_one_scale(const smm_gemm_desc *desc) {
    return desc->a.scales.block_rows == SMM_WHOLE_AXIS && desc->a.scales.block_k >= desc->k;
}

/// The rows of `tokens.data`.
static inline int32_t smm_moe_token_rows(const smm_moe_layer *layer, const smm_moe_schedule *schedule) {
    return schedule->tokens.is_gathered ? schedule->rows / layer->desc.top_k : schedule->rows;
}

/// Fills all of a schedule that has its `rows` and `may_read_tokens`, but for the places in the workspace.
smm_status smm_moe_plan_products(const smm_moe_layer *layer, const smm_device *device, smm_moe_schedule *schedule);

void smm_moe_release_schedule(smm_moe_schedule *schedule);

/// Has the steps write the products' inputs as their kernels read them, where that saves a pre-pass and its copy.
void smm_moe_take_over_expansions(const smm_moe_layer *layer, smm_moe_schedule *schedule);

/// The workspace is used from its first address that is a multiple of this.
enum { SMM_MOE_ALIGNMENT = 128 };

typedef struct smm_moe_plan {
    smm_plan plan;
    smm_moe_layer layer;
    smm_moe_schedule schedule;
    int32_t slice_tokens;
} smm_moe_plan;

#endif
