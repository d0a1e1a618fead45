// A family of GPU kernels. The back end offers a descriptor to each in turn, the most specialised first.
#ifndef SMM_CUDA_PLAN_FAMILY_H
#define SMM_CUDA_PLAN_FAMILY_H

#include "cuda/device/problem.h"
#include "cuda/plan/forcing.h"
#include "cuda/plan/prepass.h"

/// What a family chose. It is the back end's state in a plan.
typedef struct smm_cuda_choice {
    const struct smm_cuda_family *family;
    smm_prepasses prepasses;
    int32_t kernel;  ///< Among the family's.
    int32_t blocks;
    int32_t settings[SMM_SETTING_COUNT];  ///< 0 for those that the family does not have.
    size_t workspace_bytes;               ///< The main kernel's own, with smm_schedule_workspace_bytes() first.
    int32_t launches;                     ///< The same, but for the one that a row index needs.
} smm_cuda_choice;

typedef struct smm_cuda_family {
    int32_t kernel_count;
    void (*kernel_query)(int32_t index, smm_kernel_info *info);
    /// Fills `choice`, which starts as zeros, or returns false if no kernel that `forcing` allows can do the product.
    bool (*choose)(const smm_gemm_desc *desc, const smm_device *device, const smm_forcing *forcing,
                   smm_cuda_choice *choice);
    /// Queues `choice->prepasses.rewritten`. `args` follow the pre-passes; their workspace is the main kernel's own,
    /// on 128 bytes. The device's context is current.
    smm_status (*run)(const smm_cuda_choice *choice, const smm_device *device, const smm_gemm_args *args, void *stream);
} smm_cuda_family;

/// An operand's element type once any cast has been made.
static inline smm_type smm_multiplied_type(const smm_operand *operand) {
    return operand->cast_type != SMM_TYPE_NONE ? operand->cast_type : operand->type;
}

/// The SMs that a product may use.
static inline int32_t smm_usable_sms(const smm_gemm_desc *desc, const smm_device *device) {
    return desc->sm_limit != 0 ? desc->sm_limit : device->processors;
}

enum { SMM_RESERVED_SHARED_BYTES = 1024 };  ///< What the driver takes for each block.

/// The rows that a group is likely to have.
static inline int64_t smm_likely_rows(const smm_gemm_desc *desc) {
    if (desc->expected_rows != 0 && !smm_grouping_is_static(desc->grouping)) {
        return desc->expected_rows;
    }
    return smm_d_has_group_axis(desc->grouping) ? desc->m : smm_ceil_div(desc->m, smm_max(desc->groups, 1));
}

/// The whole rounds in which `workers` get through `work`; at least one.
static inline double smm_rounds(double work, int32_t workers) {
    return work > workers ? (double)(int64_t)((work < 1e15 ? work - 1 : 1e15) / workers) + 1 : 1;
}

/// Whether no other launch setting is forced than this one.
static inline bool smm_forcing_sets_only(const smm_forcing *forcing, smm_setting setting) {
    for (int other = 0; other < SMM_SETTING_COUNT; other++) {
        if (other != (int)setting && forcing->settings[other] != 0) {
            return false;
        }
    }
    return true;
}

extern const smm_cuda_family smm_stream_family;
extern const smm_cuda_family smm_hopper_family;
extern const smm_cuda_family smm_portable_family;

#endif
