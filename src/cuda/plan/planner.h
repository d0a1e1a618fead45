// The planner. It routes a product to each kernel that can take it, and chooses among the launches that those list.
#ifndef SMM_CUDA_PLAN_PLANNER_H
#define SMM_CUDA_PLAN_PLANNER_H

#include "cuda/plan/family.h"

enum { SMM_WORKSPACE_ALIGNMENT = 128 };

/// A product as it is offered to kernels: the caller's, or what is left of that once the planner has done its part.
typedef struct smm_offer {
    smm_prepasses casts;
    size_t result_bytes;  ///< Of an f32 result for the post-pass, or 0 if there is none.
    smm_product product;
    smm_features features;
    double nanoseconds;  ///< Of the planner's part.
} smm_offer;

/// An offer after a kernel's route.
typedef struct smm_routed {
    smm_route route;
    smm_prepasses prepasses;
    smm_product product;
} smm_routed;

/// The back end's state in a plan.
typedef struct smm_choice {
    const smm_family *family;
    int32_t kernel;  ///< Among the family's.
    bool unpacks;    ///< No kernel takes the packed B, so all else here is about a plain copy.
    smm_offer offer;
    smm_routed routed;
    smm_candidate launch;
    int32_t launches;
    // In the workspace, after its start is rounded up. The casts' results come first.
    size_t result_offset;
    size_t prepasses_offset;
    size_t schedule_offset;
    size_t unpacked_offset;
    size_t family_offset;
    size_t workspace_bytes;  ///< With room for that rounding.
} smm_choice;

int32_t smm_planner_kernel_count(void);

/// `index` counts the kernels of all families.
smm_kernel_row smm_planner_kernel(int32_t index);

/// `device` must outlive `choice`.
smm_status smm_planner_choose(const smm_gemm_desc *desc, smm_routing routing, const smm_device *device,
                              smm_choice *choice);

/// See smm_plan_hand_over_expansion().
smm_expansion smm_planner_drop_expansion(const smm_gemm_desc *desc, smm_choice *choice);

#endif
