// The contract between the core and a back end. The core validates and dispatches; a back end chooses and runs kernels.
#ifndef SMM_CORE_BACKEND_H
#define SMM_CORE_BACKEND_H

#include <stdalign.h>

#include "core/expansion.h"
#include "core/features.h"
#include "core/moe_choices.h"

#define SMM_PLAN_STATE_BYTES 2048

typedef struct smm_backend smm_backend;
struct smm_conversion;
struct smm_pack_job;

struct smm_plan {
    // Valid, and with every default spelled out:
    //   - `groups` is 1 when dense; `group_alignment` and both alignments of each operand are set;
    //   - every stride is literal, and `group_stride` is 0 where there is no group axis;
    //   - `block_rows` and `block_k` are positive. Any block that spans its axis has the stride 0; its size is
    //     SMM_WHOLE_AXIS if the caller wrote 0;
    //   - `sm_limit` is 0 (none) or below the device's count; `kernel` is NULL once planning is over.
    smm_gemm_desc desc;
    smm_features features;  // Those of `desc`.
    smm_routing routing;    // Then it runs only by `routed_gemm`.
    smm_device device;
    const smm_backend *backend;
    smm_plan_info info;  // The back end sets `kernel`, `launches` and `workspace_bytes`; the core, the rest.
    // Predicted, by a back end whose model is good enough to compare one product with another; otherwise 0.
    double nanoseconds;
    // Set only in the plan of a whole layer (core/moe.h), whose `backend` does nothing but describe it. Frees its
    // parts.
    void (*release_layer)(smm_plan *plan);
    alignas(16) unsigned char state[SMM_PLAN_STATE_BYTES];  // The back end's own; not cleared, never freed.
};

#define SMM_WHOLE_AXIS INT64_C(0x7FFFFF80)

struct smm_backend {
    smm_status (*device_count)(int32_t *count);
    smm_status (*device_query)(int32_t index, smm_device *device);
    int32_t (*kernel_count)(void);
    // `info` starts as zeros, but for its size and kind of device.
    void (*kernel_query)(int32_t index, smm_kernel_info *info);
    // Called for every valid descriptor, empty ones included.
    smm_status (*plan)(smm_plan *plan);
    size_t (*describe)(const smm_plan *plan, char *text, size_t capacity);
    // Called with checked buffers, and only if D has elements.
    smm_status (*gemm)(const smm_plan *plan, const smm_gemm_args *args, void *stream);
    // NULL in a back end that makes no plans with a routing.
    smm_status (*routed_gemm)(const smm_plan *plan, const smm_gemm_args *args, const smm_moe_choices *choices,
                              void *stream);
    // NULL in a back end that expands no operand.
    smm_expansion (*hand_over_expansion)(smm_plan *plan);
    // Quantising, dequantising and repacking (core/conversion.h). The first needs no buffers; the second gets checked
    // ones, even if there are no elements.
    size_t (*convert_workspace)(const struct smm_conversion *conversion);
    smm_status (*convert)(const struct smm_conversion *conversion, const smm_device *device, void *stream);
    // One step of packing or unpacking (core/pack_job.h), on checked buffers.
    smm_status (*pack)(const struct smm_pack_job *job, const smm_device *device, void *stream);
};

/// smm_plan_create() for a product that is grouped by offsets. Its `m` is the most rows that the routes can give.
smm_status smm_plan_create_routed(const smm_gemm_desc *desc, smm_routing routing, const smm_device *device,
                                  smm_plan **plan);

/// If a plan's only pre-pass expands an A that is 16-bit or FP8, this drops it and says what it did. The caller must
/// then pass A in that form.
smm_expansion smm_plan_hand_over_expansion(smm_plan *plan);

extern const smm_backend smm_cpu_backend;
extern const smm_backend smm_cuda_backend;  // Linked only where SMM_WITH_CUDA is defined.

#endif
