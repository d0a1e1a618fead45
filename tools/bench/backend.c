// The table of back ends, and the three that are scalemm itself.
#include "backend.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "messages.h"

static bool library_probe(char *text, size_t capacity) {
    snprintf(text, capacity, "scalemm %s", smm_version());
    return true;
}

static bool explain(const contestant *self) {
    size_t length = smm_plan_describe(self->state, NULL, 0);
    char *text = malloc(length + 1);
    if (!text) {
        return FAIL("out of host memory");
    }
    smm_plan_describe(self->state, text, length + 1);
    char *rest = NULL;
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        say("INFO", "%s plan: %s", self->label, line);
    }
    free(text);
    return true;
}

bool adopt_plan(contestant *self, smm_plan *plan, const options *given) {
    smm_plan_info info = {.size = sizeof info};
    bool good = library_ok(smm_plan_query(plan, &info));
    self->state = plan;
    self->workspace_bytes = info.workspace_bytes;
    if (good && given->verbose) {
        say("INFO", "%s runs kernel %s", self->label, info.kernel);
    }
    return good && (!given->explain || explain(self));
}

bool hold_as_a_layer(const place *where, const options *given, smm_activation activation, problem *task) {
    smm_gemm_desc desc = gemm_desc(task);
    desc.activation = activation;
    desc.kernel = given->kernel;
    // A forced kernel that takes plain weights would have packed ones unpacked for it on every call.
    smm_plan *forced = NULL;
    bool stays_plain =
        given->plain_weights || (given->kernel && smm_plan_create(&desc, &where->device, &forced) == SMM_OK);
    smm_plan_destroy(forced);
    if (stays_plain) {
        return true;
    }
    smm_pack_info info = {.size = sizeof info};
    bool good = library_ok(smm_pack_query(&desc, &where->device, &info));
    task->b.is_constant = true;
    task->b.packing = info.packing;
    task->b.packed_bytes = info.packed_bytes;
    if (info.packing && given->verbose) {
        say("INFO", "Packed B into %zu bytes", info.packed_bytes);
    }
    return good;
}

static bool library_plan(contestant *self, const options *given) {
    if (self->id == BACKEND_SCALEMM && given->routine == ROUTINE_WEIGHT_ONLY &&
        !hold_as_a_layer(self->where, given, self->task.activation, &self->task)) {
        return false;
    }
    smm_gemm_desc desc = gemm_desc(&self->task);
    if (self->id == BACKEND_SCALEMM) {
        desc.kernel = given->kernel;
    } else if (self->id == BACKEND_CPU) {
        self->where = cpu_place();
    } else if (is_gpu(self->where)) {
        desc.kernel = "portable";
    } else {
        return FAIL("it needs a GPU");
    }
    smm_plan *plan = NULL;
    return self->where && library_ok(smm_plan_create(&desc, &self->where->device, &plan)) &&
           adopt_plan(self, plan, given);
}

static smm_operand_args operand_args(const operand *which, const operand_layout *layout, const char *inputs) {
    return (smm_operand_args){.data = inputs + layout->multiplied,
                              .scales = which->scale_count ? inputs + layout->scales : NULL};
}

static bool library_run(contestant *self, const char *inputs) {
    const problem *task = &self->task;
    bool has_counts = task->grouping == SMM_GROUPING_OFFSETS || task->grouping == SMM_GROUPING_MASKED;
    smm_gemm_args args = {.size = sizeof args,
                          .a = operand_args(&task->a, &self->layout.a, inputs),
                          .b = operand_args(&task->b, &self->layout.b, inputs),
                          .counts = has_counts ? (const int32_t *)(inputs + self->layout.counts) : NULL,
                          .alpha = task->b.has_global_scale ? inputs + self->layout.alpha : NULL,
                          .bias = task->has_bias ? inputs + self->layout.bias : NULL,
                          .d = self->output,
                          .workspace = self->workspace,
                          .workspace_bytes = self->workspace_bytes};
    return library_ok(smm_gemm(self->state, &args, self->where->stream));
}

static void library_destroy(contestant *self) {
    smm_plan_destroy(self->state);
}

const backend library_backend = {library_probe, library_plan, library_run, library_destroy, .is_peer = false};

const backend *find_backend(enum backend_id id) {
    if (id == BACKEND_SCALEMM || id == BACKEND_PORTABLE || id == BACKEND_CPU) {
        return &library_backend;
    }
#ifdef BENCH_CUBLAS
    if (id == BACKEND_CUBLAS) {
        return &cublas_backend;
    }
#endif
#ifdef BENCH_CUDNN
    if (id == BACKEND_CUDNN) {
        return &cudnn_backend;
    }
#endif
    set_failure(id > BACKEND_CUDNN ? "it is FlashInfer's own, and not part of this command"
                                   : "this command was built without its headers");
    return NULL;
}
