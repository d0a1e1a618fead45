// The CUDA back end: picks a family of kernels, lays out the workspace, and queues pre-passes and the main kernel.
#include "core/backend.h"

#include <assert.h>
#include <stdio.h>

#include "core/error.h"
#include "cuda/convert/quantize.h"
#include "cuda/device/problem.h"
#include "cuda/driver.h"
#include "cuda/plan/family.h"

enum { WORKSPACE_ALIGNMENT = 128 };

static const smm_cuda_family *const families[] = {&smm_stream_family, &smm_hopper_family, &smm_portable_family};
enum { FAMILY_COUNT = sizeof families / sizeof families[0] };

static_assert(sizeof(smm_cuda_choice) <= SMM_PLAN_STATE_BYTES, "a choice must fit in a plan");

static int32_t kernel_count(void) {
    int32_t count = 0;
    for (int i = 0; i < FAMILY_COUNT; i++) {
        count += families[i]->kernel_count;
    }
    return count;
}

static void kernel_query(int32_t index, smm_kernel_info *info) {
    for (int i = 0; i < FAMILY_COUNT; index -= families[i++]->kernel_count) {
        if (index >= 0 && index < families[i]->kernel_count) {
            info->device_kind = SMM_DEVICE_CUDA;
            families[i]->kernel_query(index, info);
        }
    }
}

static smm_status refuse(const smm_plan *plan, const smm_forcing *forcing) {
    if (plan->desc.kernel == NULL) {
        return smm_fail(SMM_ERROR_UNSUPPORTED, "no GPU kernel can do this product; pass CPU buffers instead");
    }
    for (int32_t i = 0; i < kernel_count(); i++) {
        smm_kernel_info info = {0};
        kernel_query(i, &info);
        if (smm_forcing_allows_kernel(forcing, info.name)) {
            return smm_fail(SMM_ERROR_UNSUPPORTED,
                            "kernel is \"%s\", which cannot do this product on this card; leave the choice to the plan",
                            plan->desc.kernel);
        }
    }
    return smm_fail(SMM_ERROR_UNSUPPORTED, "kernel is \"%s\" but the name of no GPU kernel starts so",
                    plan->desc.kernel);
}

static size_t own_workspace_offset(const smm_cuda_choice *choice) {
    return (size_t)smm_round_up((int64_t)choice->prepasses.workspace_bytes, WORKSPACE_ALIGNMENT);
}

static void report_choice(const smm_cuda_choice *choice, smm_plan *plan) {
    smm_kernel_info kernel = {0};
    choice->family->kernel_query(choice->kernel, &kernel);
    plan->info.kernel = kernel.name;
    if (plan->info.d_bytes > 0) {
        const size_t bytes = own_workspace_offset(choice) + choice->workspace_bytes;
        plan->info.workspace_bytes = bytes == 0 ? 0 : bytes + WORKSPACE_ALIGNMENT;
        plan->info.launches =
            choice->prepasses.launches + choice->launches + (plan->desc.grouping == SMM_GROUPING_ROW_INDEX ? 1 : 0);
    }
}

static smm_status plan_gemm(smm_plan *plan) {
    smm_forcing forcing;
    SMM_TRY(smm_cuda_check_capability(&plan->device));
    SMM_TRY(smm_forcing_parse(plan->desc.kernel, &forcing));
    smm_cuda_choice *choice = (smm_cuda_choice *)plan->state;
    for (int i = 0; i < FAMILY_COUNT; i++) {
        *choice = (smm_cuda_choice){.family = families[i]};
        if (families[i]->choose(&plan->desc, &plan->device, &forcing, choice)) {
            report_choice(choice, plan);
            return SMM_OK;
        }
    }
    return refuse(plan, &forcing);
}

static size_t describe(const smm_plan *plan, char *text, size_t capacity) {
    static const char *const steps[][2] = {
        [SMM_PREPASS_NONE] = {"", ""},
        [SMM_PREPASS_REALIGN] = {"realign a\n", "realign b\n"},
        [SMM_PREPASS_CAST] = {"cast a\n", "cast b\n"},
        [SMM_PREPASS_EXPAND] = {"expand a\n", "expand b\n"},
        [SMM_PREPASS_FOLD] = {"fold a\n", "fold b\n"},
        [SMM_PREPASS_FOLD_INTERLEAVED] = {"fold a\n", "fold b\n"},
    };
    const smm_cuda_choice *choice = (const smm_cuda_choice *)plan->state;
    char settings[SMM_SETTINGS_TEXT_BYTES];
    smm_settings_print(choice->settings, settings);
    return (size_t)snprintf(text, capacity, "%s%s%s%s%s on %d blocks, %zu bytes of workspace\n",
                            steps[choice->prepasses.a.kind][0], steps[choice->prepasses.b.kind][1],
                            plan->desc.grouping == SMM_GROUPING_ROW_INDEX ? "find runs of rows\n" : "",
                            plan->info.kernel, settings, choice->blocks, plan->info.workspace_bytes);
}

static smm_status queue_steps(const smm_plan *plan, smm_gemm_args args, void *stream) {
    const smm_cuda_choice *choice = (const smm_cuda_choice *)plan->state;
    const bool has_workspace = plan->info.workspace_bytes > 0;
    if (has_workspace) {
        args.workspace = (char *)args.workspace + -(uintptr_t)args.workspace % WORKSPACE_ALIGNMENT;
    }
    SMM_TRY(smm_prepasses_run(&plan->desc, &choice->prepasses, &plan->device, &args, stream));
    if (has_workspace) {
        args.workspace = (char *)args.workspace + own_workspace_offset(choice);
    }
    return choice->family->run(choice, &plan->device, &args, stream);
}

static smm_status gemm(const smm_plan *plan, const smm_gemm_args *args, void *stream) {
    bool pushed = false;
    SMM_TRY(smm_cuda_enter(&plan->device, &pushed));
    const smm_status status = queue_steps(plan, *args, stream);
    smm_cuda_leave(pushed);
    return status;
}

const smm_backend smm_cuda_backend = {
    .device_count = smm_cuda_device_count,
    .device_query = smm_cuda_device_query,
    .kernel_count = kernel_count,
    .kernel_query = kernel_query,
    .plan = plan_gemm,
    .describe = describe,
    .gemm = gemm,
    .convert_workspace = smm_cuda_convert_workspace,
    .convert = smm_cuda_convert,
};
