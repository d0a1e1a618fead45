// The CPU back end: its kernel table, and the steps of a run.
#include "core/backend.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/error.h"
#include "core/pack.h"
#include "core/unpack_values.h"
#include "cpu/device.h"
#include "cpu/epilogue.h"
#include "cpu/kernel.h"
#include "cpu/quantize.h"
#include "cpu/threads.h"

// Fastest first.
static const smm_cpu_kernel *const kernels[] = {
#ifdef __x86_64__
    &smm_cpu_avx512_kernel,
    &smm_cpu_avx2_kernel,
#endif
    &smm_cpu_plain_kernel,
    &smm_cpu_reference_kernel,
};

enum { KERNEL_COUNT = sizeof kernels / sizeof kernels[0] };

typedef struct cpu_plan {
    const smm_cpu_kernel *kernel;
} cpu_plan;

_Static_assert(sizeof(cpu_plan) <= SMM_PLAN_STATE_BYTES, "the plan's state is too small");

static int32_t kernel_count(void) {
    return KERNEL_COUNT;
}

static void kernel_query(int32_t index, smm_kernel_info *info) {
    const smm_cpu_kernel *kernel = kernels[index];
    *info = (smm_kernel_info){.size = sizeof *info,
                              .name = kernel->name,
                              .device_kind = SMM_DEVICE_CPU,
                              .tile_m = kernel->tile_m,
                              .tile_n = kernel->tile_n,
                              .tile_k = kernel->tile_k};
}

static smm_status choose_kernel(const char *prefix, smm_features features, const smm_cpu_kernel **chosen) {
    const smm_cpu_kernel *named = NULL;
    for (int i = 0; i < KERNEL_COUNT; i++) {
        if (strncmp(kernels[i]->name, prefix, strlen(prefix)) == 0) {
            named = kernels[i];
            if (named->runs_here() && !(features & ~named->supports)) {
                *chosen = named;
                return SMM_OK;
            }
        }
    }
    if (named) {
        SMM_TRY(smm_check_features(named->name, features, named->supports));
        return smm_fail(SMM_ERROR_UNSUPPORTED,
                        "kernel is \"%s\" but this processor lacks its instructions; leave the choice free", prefix);
    }
    return smm_fail(SMM_ERROR_INVALID, "kernel is \"%s\" but must start the name of a CPU kernel, such as \"%s\"",
                    prefix, smm_cpu_reference_kernel.name);
}

static smm_status make_plan(smm_plan *plan) {
    cpu_plan *state = (cpu_plan *)plan->state;
    SMM_TRY(choose_kernel(plan->desc.kernel ? plan->desc.kernel : "", plan->features & ~SMM_FEATURE_B_PACKED,
                          &state->kernel));
    plan->info.kernel = state->kernel->name;
    return SMM_OK;
}

static size_t describe(const smm_plan *plan, char *text, size_t capacity) {
    const cpu_plan *state = (const cpu_plan *)plan->state;
    return (size_t)snprintf(text, capacity, "%s%s (%s)\n", plan->desc.b_packing != 0 ? "unpack b\n" : "",
                            state->kernel->name, state->kernel->summary);
}

static void zero_unused_rows(const smm_gemm_desc *desc, const smm_gemm_args *args) {
    const int32_t *counts = args->counts;
    if (desc->grouping == SMM_GROUPING_OFFSETS) {
        smm_zero_rows(desc, args, 0, counts[0]);
        smm_zero_rows(desc, args, counts[desc->groups], desc->m);
        return;
    }
    if (desc->grouping == SMM_GROUPING_ROW_INDEX) {
        bool follows_run = false;
        for (int64_t row = 0; row < desc->m; row++) {
            follows_run = counts[row] >= 0 || (follows_run && row % desc->group_alignment != 0);
            if (follows_run && counts[row] < 0) {
                smm_zero_rows(desc, args, row, row + 1);
            }
        }
        return;
    }
    for (int64_t group = 0; group < desc->groups; group++) {
        smm_zero_rows(desc, args, counts[group], smm_min(smm_round_up(counts[group], desc->group_alignment), desc->m));
    }
}

static smm_status check_no_stream(void *stream) {
    return stream ? smm_fail(SMM_ERROR_INVALID, "stream is %p but must be NULL for a CPU plan", stream) : SMM_OK;
}

static void run_job(const smm_pack_job *job, int threads) {
    const int64_t items = smm_pack_items(job);
#pragma omp parallel for num_threads(threads)
    for (int64_t item = 0; item < items; item++) {
        if (job->step == SMM_UNPACK_VALUES) {
            smm_unpack_values_item(job, item);
        } else {
            smm_pack_item(job, item);
        }
    }
}

static smm_status pack(const smm_pack_job *job, const smm_device *device, void *stream) {
    SMM_TRY(check_no_stream(stream));
    run_job(job, smm_cpu_threads(device->processors));
    return SMM_OK;
}

static smm_status unpack_b(smm_gemm_desc *desc, smm_gemm_args *args, int threads, void **memory) {
    if (desc->b_packing == 0 || desc->groups == 0) {
        return SMM_OK;
    }
    *memory = malloc(smm_unpacked_bytes(desc));
    if (!*memory) {
        return smm_fail(SMM_ERROR_MEMORY, "no memory for the %zu bytes of an unpacked b", smm_unpacked_bytes(desc));
    }
    const smm_pack_job job = smm_unpacking_job(desc, *memory, args);
    run_job(&job, threads);
    desc->b_packing = 0;
    return SMM_OK;
}

static smm_status gemm(const smm_plan *plan, const smm_gemm_args *args, void *stream) {
    const cpu_plan *state = (const cpu_plan *)plan->state;
    const smm_gemm_desc *desc = &plan->desc;
    SMM_TRY(check_no_stream(stream));
    SMM_TRY(smm_check_counts(desc, args->counts));
    const int threads = smm_cpu_threads(desc->sm_limit ? desc->sm_limit : plan->device.processors);
    smm_gemm_desc rewritten = *desc;
    smm_gemm_args buffers = *args;
    void *unpacked = NULL;
    void *cast = NULL;
    SMM_TRY(unpack_b(&rewritten, &buffers, threads, &unpacked));
    smm_status status = smm_cpu_cast_operands(&rewritten, &buffers, threads, &cast);
    if (status == SMM_OK) {
        status = smm_cpu_schedule(state->kernel, &rewritten, &buffers, threads);
    }
    free(cast);
    free(unpacked);
    if (status == SMM_OK && desc->zero_unused_rows) {
        zero_unused_rows(desc, args);
    }
    return status;
}

const smm_backend smm_cpu_backend = {.device_count = smm_cpu_device_count,
                                     .device_query = smm_cpu_device_query,
                                     .kernel_count = kernel_count,
                                     .kernel_query = kernel_query,
                                     .plan = make_plan,
                                     .describe = describe,
                                     .gemm = gemm,
                                     .convert_workspace = smm_cpu_convert_workspace,
                                     .convert = smm_cpu_convert,
                                     .pack = pack};
