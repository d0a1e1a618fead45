// The entry points of a mixture-of-experts layer.
#include "core/error.h"

static smm_status refuse(const void *first, const void *second, const void *third) {
    (void)first;
    (void)second;
    (void)third;
    return smm_fail(SMM_ERROR_UNSUPPORTED, "this build has no layer of experts");
}

smm_status smm_moe_plan_create(const smm_moe_desc *desc, const smm_device *device, smm_plan **plan) {
    return refuse(desc, device, (const void *)plan);
}

smm_status smm_moe_workspace_bound(const smm_moe_desc *desc, const smm_device *device, size_t *bytes) {
    return refuse(desc, device, bytes);
}

smm_status smm_moe(const smm_plan *plan, const smm_moe_args *args, void *stream) {
    return refuse(plan, args, stream);
}
