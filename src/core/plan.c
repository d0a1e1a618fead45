// The entry points that make, inspect and run a plan.
#include <stdlib.h>

#include "core/checks.h"
#include "core/descriptor.h"
#include "core/device.h"
#include "core/layout.h"

enum { WORKSPACE_ALIGNMENT = 16 };

// What smm_plan_create() allocates: the plan that back ends see, then what the core needs to check buffers.
typedef struct checked_plan {
    smm_plan plan;
    smm_gemm_footprints footprints;
    smm_footprint workspace;
} checked_plan;

static void note_workspace(checked_plan *checked) {
    checked->workspace = smm_footprint_of_array((int64_t)checked->plan.info.workspace_bytes, 1);
    checked->workspace.alignment = WORKSPACE_ALIGNMENT;
}

static smm_status fill_plan(const smm_gemm_desc *desc, const smm_device *device, checked_plan *checked) {
    smm_plan *plan = &checked->plan;
    const smm_gemm_footprints *footprints = &checked->footprints;
    SMM_TRY(smm_gemm_resolve(desc, &plan->desc, &checked->footprints));
    plan->release_layer = NULL;
    plan->nanoseconds = 0;
    plan->features = smm_features_of(&plan->desc);
    SMM_TRY(smm_device_resolve(device, &plan->device, &plan->backend));
    if (plan->routing != SMM_ROUTING_NONE && !plan->backend->routed_gemm) {
        return smm_fail(SMM_ERROR_UNSUPPORTED, "this device's products cannot read a router's choices");
    }
    if (plan->desc.sm_limit >= plan->device.processors) {
        plan->desc.sm_limit = 0;
    }
    plan->info = (smm_plan_info){.size = sizeof plan->info,
                                 .a_bytes = footprints->a.data.bytes,
                                 .a_scales_bytes = footprints->a.scales.bytes,
                                 .b_bytes = footprints->b.data.bytes,
                                 .b_scales_bytes = footprints->b.scales.bytes,
                                 .d_bytes = footprints->d.bytes,
                                 .d_scales_bytes = footprints->d_scales.bytes,
                                 .b_zero_points_bytes = footprints->b.zero_points.bytes};
    SMM_TRY(plan->backend->plan(plan));
    plan->desc.kernel = NULL;
    note_workspace(checked);
    return SMM_OK;
}

smm_status smm_plan_create_routed(const smm_gemm_desc *desc, smm_routing routing, const smm_device *device,
                                  smm_plan **plan) {
    if (!plan) {
        return smm_fail(SMM_ERROR_INVALID, "plan is NULL but must point to where the new plan goes");
    }
    *plan = NULL;
    checked_plan *checked = malloc(sizeof *checked);
    if (!checked) {
        return smm_fail(SMM_ERROR_MEMORY, "no memory for a plan of %zu bytes", sizeof *checked);
    }
    checked->plan.routing = routing;
    const smm_status status = fill_plan(desc, device, checked);
    if (status != SMM_OK) {
        free(checked);
        return status;
    }
    *plan = &checked->plan;
    return SMM_OK;
}

smm_status smm_plan_create(const smm_gemm_desc *desc, const smm_device *device, smm_plan **plan) {
    return smm_plan_create_routed(desc, SMM_ROUTING_NONE, device, plan);
}

smm_expansion smm_plan_hand_over_expansion(smm_plan *plan) {
    if (!plan->backend->hand_over_expansion) {
        return SMM_EXPANSION_NONE;
    }
    const smm_expansion expansion = plan->backend->hand_over_expansion(plan);
    note_workspace((checked_plan *)plan);
    return expansion;
}

void smm_plan_destroy(smm_plan *plan) {
    if (plan && plan->release_layer) {
        plan->release_layer(plan);
    }
    free(plan);
}

size_t smm_plan_workspace_bytes(const smm_plan *plan) {
    return plan ? plan->info.workspace_bytes : 0;
}

static smm_status refuse_missing_plan(void) {
    return smm_fail(SMM_ERROR_INVALID, "plan is NULL but must come from smm_plan_create()");
}

smm_status smm_plan_query(const smm_plan *plan, smm_plan_info *info) {
    if (!plan) {
        return refuse_missing_plan();
    }
    SMM_TRY(smm_check_struct("info", info, SMM_FIRST_SIZE(smm_plan_info, d_bytes)));
    smm_write_struct(info, &plan->info, sizeof plan->info);
    return SMM_OK;
}

size_t smm_plan_describe(const smm_plan *plan, char *text, size_t capacity) {
    if (text && capacity) {
        text[0] = '\0';
    }
    return plan ? plan->backend->describe(plan, text, text ? capacity : 0) : 0;
}

static bool same_stride(const smm_axis *c, const smm_axis *d) {
    return d->count == 1 || c->stride == d->stride;
}

// In place, each element of C is read only by whoever then writes it.
static bool accumulates_in_place(const checked_plan *checked, const smm_gemm_args *args) {
    const smm_gemm_desc *desc = &checked->plan.desc;
    const smm_axis *c = checked->footprints.c.axes;
    const smm_axis *d = checked->footprints.d.axes;
    return args->c == args->d && desc->c.type == desc->d.type && !smm_is_gated(desc->activation) &&
           same_stride(&c[0], &d[0]) && same_stride(&c[1], &d[1]) && same_stride(&c[2], &d[2]);
}

static smm_status check_args(const checked_plan *checked, const smm_gemm_args *args) {
    const smm_gemm_footprints *footprints = &checked->footprints;
    if (args->workspace_bytes < checked->workspace.bytes) {
        return smm_fail(SMM_ERROR_INVALID, "workspace_bytes is %zu but this plan needs %zu", args->workspace_bytes,
                        checked->workspace.bytes);
    }
    const smm_buffer buffers[] = {
        {"d", args->d, &footprints->d},
        {"d_scales", args->d_scales, &footprints->d_scales},
        {"workspace", args->workspace, &checked->workspace},
        {"a.data", args->a.data, &footprints->a.data},
        {"a.scales", args->a.scales, &footprints->a.scales},
        {"a.global_scale", args->a.global_scale, &footprints->a.global_scale},
        {"b.data", args->b.data, &footprints->b.data},
        {"b.scales", args->b.scales, &footprints->b.scales},
        {"b.global_scale", args->b.global_scale, &footprints->b.global_scale},
        {"b_zero_points", args->b_zero_points, &footprints->b.zero_points},
        {"counts", args->counts, &footprints->counts},
        {"alpha", args->alpha, &footprints->alpha},
        {"bias", args->bias, &footprints->bias},
        {"output_scale", args->output_scale, &footprints->output_scale},
        {"c", args->c, &footprints->c},  // Last, so that it can be left out.
    };
    const int count = (int)(sizeof buffers / sizeof buffers[0]);
    return smm_check_buffers(buffers, accumulates_in_place(checked, args) ? count - 1 : count, 3);
}

smm_status smm_gemm(const smm_plan *plan, const smm_gemm_args *args, void *stream) {
    if (!plan) {
        return refuse_missing_plan();
    }
    if (plan->release_layer) {
        return smm_fail(SMM_ERROR_INVALID, "plan is that of a layer of experts, so it must be run by smm_moe()");
    }
    smm_gemm_args full;
    SMM_TRY(smm_read_struct("args", args, SMM_FIRST_SIZE(smm_gemm_args, workspace_bytes), &full, sizeof full));
    if (plan->info.d_bytes == 0) {
        return SMM_OK;
    }
    SMM_TRY(check_args((const checked_plan *)plan, &full));
    return plan->backend->gemm(plan, &full, stream);
}
