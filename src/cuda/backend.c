// The CUDA back end: keeps the planner's choice in a plan, describes it, and queues its steps.
#include "core/backend.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "core/pack.h"
#include "cuda/convert/quantize.h"
#include "cuda/plan/planner.h"
#include "cuda/plan/postpass.h"

extern smm_cuda_image smm_image_convert_pack;
extern smm_cuda_image smm_image_convert_unpack_values;

static_assert(sizeof(smm_choice) <= SMM_PLAN_STATE_BYTES, "a choice must fit in a plan");

static void kernel_query(int32_t index, smm_kernel_info *info) {
    const smm_kernel_row row = smm_planner_kernel(index);
    info->name = row.name;
    info->tile_m = row.tile_m;
    info->tile_n = row.tile_n;
    info->tile_k = row.tile_k;
    info->sums_in_fp8_tensor_cores = row.sums_in_fp8;
}

static void report_needs(const smm_choice *choice, smm_plan_info *info) {
    if (info->d_bytes > 0) {
        info->workspace_bytes = choice->workspace_bytes;
        info->launches = choice->launches;
    }
}

static smm_status plan_gemm(smm_plan *plan) {
    smm_choice *choice = (smm_choice *)plan->state;
    SMM_TRY(smm_cuda_check_capability(&plan->device));
    SMM_TRY(smm_planner_choose(&plan->desc, plan->routing, &plan->device, choice));
    plan->info.kernel = choice->family->row(choice->kernel).name;
    plan->nanoseconds = choice->family == &smm_hopper_family ? choice->launch.nanoseconds : 0;
    report_needs(choice, &plan->info);
    return SMM_OK;
}

static smm_expansion hand_over_expansion(smm_plan *plan) {
    smm_choice *choice = (smm_choice *)plan->state;
    const smm_expansion expansion = smm_planner_drop_expansion(&plan->desc, choice);
    report_needs(choice, &plan->info);
    return expansion;
}

enum { STEPS_TEXT_BYTES = 128 };

static void describe_prepasses(const smm_prepasses *prepasses, char steps[STEPS_TEXT_BYTES]) {
    const smm_prepass_kind kinds[] = {prepasses->a.kind, prepasses->b.kind};
    for (int i = 0; i < 2; i++) {
        const size_t length = strlen(steps);
        if (kinds[i] != SMM_PREPASS_NONE) {
            (void)snprintf(steps + length, STEPS_TEXT_BYTES - length, "%s %c\n", smm_prepass_name(kinds[i]), 'a' + i);
        }
    }
}

static size_t describe(const smm_plan *plan, char *text, size_t capacity) {
    const smm_choice *choice = (const smm_choice *)plan->state;
    char steps[STEPS_TEXT_BYTES];
    char settings[SMM_SETTINGS_TEXT_BYTES];
    (void)snprintf(steps, sizeof steps, "%s", choice->unpacks ? "unpack b\n" : "");
    describe_prepasses(&choice->offer.casts, steps);
    describe_prepasses(&choice->routed.prepasses, steps);
    smm_settings_print(&choice->launch.settings, settings);
    return (size_t)snprintf(text, capacity, "%s%s%s%s on %d blocks, %zu bytes of workspace\n%s", steps,
                            plan->desc.grouping == SMM_GROUPING_ROW_INDEX ? "find runs of rows\n" : "",
                            plan->info.kernel, settings, choice->launch.blocks, plan->info.workspace_bytes,
                            choice->offer.result_bytes > 0 ? "quantise d\n" : "");
}

static char *workspace_at(const smm_gemm_args *args, size_t offset) {
    char *start = args->workspace;
    return start == NULL ? NULL : start + -(uintptr_t)start % SMM_WORKSPACE_ALIGNMENT + offset;
}

// Under an SM limit, only one block to an SM is sure to keep to it.
static smm_status queue_job(const smm_pack_job *job, const smm_device *device, int32_t sm_limit, void *stream) {
    enum { THREADS = 128, BLOCKS_ON_SM = 64 };
    const int64_t most = sm_limit != 0 ? sm_limit : (int64_t)device->processors * BLOCKS_ON_SM;
    const smm_cuda_launch launch = {
        .image = job->step == SMM_UNPACK_VALUES ? &smm_image_convert_unpack_values : &smm_image_convert_pack,
        .blocks = (uint32_t)smm_min(smm_max(smm_pack_items(job) / THREADS, 1), most),
        .threads = THREADS,
        .params = job};
    return smm_cuda_run(device, &launch, stream);
}

static smm_status pack(const smm_pack_job *job, const smm_device *device, void *stream) {
    bool pushed = false;
    SMM_TRY(smm_cuda_enter(device, &pushed));
    const smm_status status = queue_job(job, device, 0, stream);
    smm_cuda_leave(pushed);
    return status;
}

static smm_status queue_steps(const smm_plan *plan, const smm_gemm_args *args, const smm_moe_choices *choices,
                              void *stream) {
    const smm_choice *choice = (const smm_choice *)plan->state;
    const smm_routed *routed = &choice->routed;
    const smm_gemm_desc *desc = &routed->product.desc;
    smm_call call = {&routed->product, &routed->route, &choice->launch, *args, .choices = choices, .stream = stream};
    if (choice->unpacks) {
        const smm_pack_job job =
            smm_unpacking_job(&plan->desc, workspace_at(args, choice->unpacked_offset), &call.args);
        SMM_TRY(queue_job(&job, &plan->device, plan->desc.sm_limit, stream));
    }
    call.args.workspace = workspace_at(args, 0);
    SMM_TRY(smm_prepasses_run(&plan->desc, &choice->offer.casts, &plan->device, &call.args, stream));
    call.args.workspace = workspace_at(args, choice->prepasses_offset);
    SMM_TRY(smm_prepasses_run(&choice->offer.product.desc, &routed->prepasses, &plan->device, &call.args, stream));
    SMM_TRY(smm_schedule_prepare(desc, args->counts, workspace_at(args, choice->schedule_offset), &plan->device, stream,
                                 &call.schedule));
    if (choice->offer.result_bytes > 0) {
        call.args.d = workspace_at(args, choice->result_offset);
    }
    call.epilogue = smm_epilogue_of(desc, &routed->product.deferred, &call.args);
    call.args.workspace = workspace_at(args, choice->family_offset);
    SMM_TRY(choice->family->run(choice->kernel, &call));
    return choice->offer.result_bytes > 0 ? smm_postpass_run(&plan->desc, args, &call) : SMM_OK;
}

static smm_status routed_gemm(const smm_plan *plan, const smm_gemm_args *args, const smm_moe_choices *choices,
                              void *stream) {
    bool pushed = false;
    SMM_TRY(smm_cuda_enter(&plan->device, &pushed));
    const smm_status status = queue_steps(plan, args, choices, stream);
    smm_cuda_leave(pushed);
    return status;
}

static smm_status gemm(const smm_plan *plan, const smm_gemm_args *args, void *stream) {
    return routed_gemm(plan, args, NULL, stream);
}

const smm_backend smm_cuda_backend = {
    .device_count = smm_cuda_device_count,
    .device_query = smm_cuda_device_query,
    .kernel_count = smm_planner_kernel_count,
    .kernel_query = kernel_query,
    .plan = plan_gemm,
    .describe = describe,
    .gemm = gemm,
    .routed_gemm = routed_gemm,
    .hand_over_expansion = hand_over_expansion,
    .convert_workspace = smm_cuda_convert_workspace,
    .convert = smm_cuda_convert,
    .pack = pack,
};
