#include "moe.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "messages.h"
#include "numbers.h"

/// The inputs are those of three problems: the tokens are the A of one, and each stack of experts the B of another.
enum { TOKENS, GATE_UP, DOWN, PARTS };
enum { QUANTIZED, BASELINE, LAYERS };
enum { CHECKED_TOKENS = 4 };

/// What both layers are given.
typedef struct workload {
    sources values[PARTS];
    int32_t *ids;
    float *weights;
} workload;

typedef struct layer {
    contestant self;  ///< First, so that a contestant leads back to its layer.
    problem parts[PARTS];
    input_layout layouts[PARTS];
    size_t starts[PARTS], ids, weights;  ///< Offsets into a copy of the inputs.
} layer;

// ---- Routing ----

static void choose_experts(const problem *task, double *scores, int32_t *ids, float *weights) {
    double total = 0;
    double highest = 0;
    for (int64_t slot = 0; slot < task->top_k; slot++) {
        int32_t best = 0;
        for (int32_t expert = 1; expert < task->groups; expert++) {
            best = scores[expert] > scores[best] ? expert : best;
        }
        highest = slot == 0 ? scores[best] : highest;
        ids[slot] = best;
        total += weights[slot] = (float)exp(scores[best] - highest);
        scores[best] = -INFINITY;
    }
    for (int64_t slot = 0; slot < task->top_k; slot++) {
        weights[slot] /= (float)total;
    }
}

/// A token takes the experts with its highest scores. Each score is normal, about a mean that its expert has drawn.
static void route(const options *given, problem *task, workload *work) {
    uint64_t state = ~task->b.seed;
    double means[SMM_MOE_MAX_EXPERTS] = {0};
    double scores[SMM_MOE_MAX_EXPERTS] = {0};
    int64_t rows[SMM_MOE_MAX_EXPERTS] = {0};
    int64_t most = 0;
    for (int64_t expert = 0; expert < task->groups; expert++) {
        means[expert] = 0.01 * (double)given->skew * random_normal(&state);
    }
    for (int64_t first = 0; first < task->m * task->top_k; first += task->top_k) {
        for (int64_t expert = 0; expert < task->groups; expert++) {
            scores[expert] = means[expert] + random_normal(&state);
        }
        choose_experts(task, scores, work->ids + first, work->weights + first);
        for (int64_t slot = 0; slot < task->top_k; slot++) {
            int64_t count = ++rows[work->ids[first + slot]];
            task->used_experts += count == 1;
            most = count > most ? count : most;
        }
    }
    say("INFO", "%" PRId64 " experts get tokens: %.1f on average, and at most %" PRId64, task->used_experts,
        (double)(task->m * task->top_k) / (double)task->used_experts, most);
}

// ---- One layer ----

static smm_activation activation_of(int part) {
    return part == GATE_UP ? SMM_ACTIVATION_SWIGLU : SMM_ACTIVATION_NONE;
}

static bool describe_parts(const options *given, bool is_baseline, layer *out) {
    const int64_t shapes[PARTS][4] = {[TOKENS] = {given->m, 1, given->k, 1},
                                      [GATE_UP] = {1, 2 * given->n, given->k, given->group_size},
                                      [DOWN] = {1, given->k, given->n, given->group_size}};
    size_t *end = &out->self.layout.bytes;
    for (int i = 0; i < PARTS; i++) {
        options part = *given;
        part.m = shapes[i][0], part.n = shapes[i][1], part.k = shapes[i][2], part.group_size = shapes[i][3];
        part.top_k = 1;
        part.input_dtype = is_baseline ? DTYPE_BF16 : given->input_dtype;
        part.random_seed = (int64_t)((uint64_t)given->random_seed + (uint64_t)i);
        if (!describe_problem(&part, &out->parts[i])) {
            return false;
        }
        out->parts[i].b.expanded = is_baseline;
        if (!is_baseline && i != TOKENS && !hold_as_a_layer(out->self.where, given, activation_of(i), &out->parts[i])) {
            return false;
        }
        out->layouts[i] = lay_out_inputs(&out->parts[i]);
        out->self.layout.unread_bytes += out->layouts[i].unread_bytes;
        out->starts[i] = reserve_bytes(end, out->layouts[i].bytes);
    }
    out->ids = reserve_bytes(end, (size_t)(given->m * given->top_k) * sizeof(int32_t));
    out->weights = reserve_bytes(end, (size_t)(given->m * given->top_k) * sizeof(float));
    return true;
}

static smm_gemm_desc product_of(const layer *self, int part) {
    const problem *task = &self->parts[part];
    const smm_operand *a = &task->a.format;
    smm_gemm_desc desc = {.size = sizeof desc,
                          .m = self->parts[TOKENS].m,
                          .n = task->n,
                          .k = task->k,
                          .groups = task->groups,
                          .a = {a->type, .scales = a->scales, .cast_type = a->cast_type, .cast_rule = a->cast_rule},
                          .b = task->b.expanded ? (smm_operand){.type = SMM_TYPE_BF16} : task->b.format,
                          .d.type = part == DOWN ? task->out_type : SMM_TYPE_NONE,
                          .activation = activation_of(part),
                          .b_is_constant = task->b.is_constant,
                          .b_packing = task->b.packing};
    desc.b.global_scale = task->b.has_global_scale ? SMM_GLOBAL_SCALE_DIVIDES : SMM_GLOBAL_SCALE_NONE;
    return desc;
}

static bool plan_layer(contestant *entry, const options *given) {
    const layer *self = (const layer *)entry;
    smm_gemm_desc first = product_of(self, GATE_UP);
    smm_gemm_desc second = product_of(self, DOWN);
    first.kernel = second.kernel = self->parts[DOWN].b.expanded ? NULL : given->kernel;
    smm_moe_desc desc = {.size = sizeof desc, .gate_up = &first, .down = &second, .top_k = (int32_t)given->top_k};
    smm_plan *plan = NULL;
    return library_ok(smm_moe_plan_create(&desc, &entry->where->device, &plan)) && adopt_plan(entry, plan, given);
}

static smm_gemm_args buffers_of(const layer *self, int part, const char *inputs) {
    const char *start = inputs + self->starts[part];
    const operand_layout *b = &self->layouts[part].b;
    return (smm_gemm_args){.size = sizeof(smm_gemm_args),
                           .a.data = inputs + self->starts[TOKENS] + self->layouts[TOKENS].a.data,
                           .b = {start + b->multiplied, start + b->scales, (const float *)(start + b->global_scale)},
                           .d = self->self.output};
}

static bool run_layer(contestant *entry, const char *inputs) {
    const layer *self = (const layer *)entry;
    smm_gemm_args first = buffers_of(self, GATE_UP, inputs);
    smm_gemm_args second = buffers_of(self, DOWN, inputs);
    smm_moe_args args = {.size = sizeof args,
                         .gate_up = &first,
                         .down = &second,
                         .ids = inputs + self->ids,
                         .weights = inputs + self->weights,
                         .workspace = entry->workspace,
                         .workspace_bytes = entry->workspace_bytes};
    return library_ok(smm_moe(entry->state, &args, entry->where->stream));
}

static const backend layer_backend = {.plan = plan_layer, .run = run_layer};

static bool fill_layer(layer *self, const workload *work) {
    contestant *entry = &self->self;
    const place *where = entry->where;
    size_t routes = (size_t)(entry->task.m * entry->task.top_k);
    size_t input_bytes = (size_t)entry->copies * entry->layout.bytes;
    bool good = where->allocate(contestant_bytes(entry), &entry->inputs);
    for (int i = 0; good && i < PARTS; i++) {
        good = make_inputs(where, &self->parts[i], &work->values[i], entry->inputs + self->starts[i]);
    }
    if (!good) {
        return false;
    }
    entry->output = entry->inputs + input_bytes;
    entry->workspace = entry->output + output_bytes(&entry->task);
    return where->transfer(entry->inputs + self->ids, work->ids, routes * sizeof *work->ids) &&
           where->transfer(entry->inputs + self->weights, work->weights, routes * sizeof *work->weights) &&
           repeat_bytes(where, entry->inputs, entry->layout.bytes, input_bytes) &&
           where->fill(entry->output, 0xFF, output_bytes(&entry->task)) &&
           run_layer(entry, entry->inputs + input_bytes - entry->layout.bytes) && where->finish();
}

// ---- Checking ----

/// Multiplies a vector by an expert's matrix, which it reads from the baseline: that holds the quantised values.
static bool project(const layer *baseline, int part, int32_t expert, const double *in, double *out) {
    const problem *task = &baseline->parts[part];
    const operand_layout *b = &baseline->layouts[part].b;
    const place *where = baseline->self.where;
    const char *start = baseline->self.inputs + baseline->starts[part];
    float global_scale = 1;
    uint16_t *matrix = malloc(b->group_bytes);
    bool good = (matrix || FAIL("out of host memory for the reference")) &&
                where->transfer(matrix, start + b->data + (size_t)expert * b->group_bytes, b->group_bytes) &&
                where->transfer(&global_scale, start + b->global_scale, sizeof global_scale);
    for (int64_t row = 0; good && row < task->n; row++) {
        double sum = 0;
        for (int64_t i = 0; i < task->k; i++) {
            uint32_t bits = (uint32_t)matrix[row * task->k + i] << 16;
            float value = 0;
            memcpy(&value, &bits, sizeof value);
            sum += in[i] * value;
        }
        out[row] = sum / global_scale;
    }
    free(matrix);
    return good;
}

/// `expected` has room for a token's result, and then for its input and all that an expert makes of it.
static bool compute_token(const layer *baseline, const workload *work, int64_t token, double *expected) {
    const problem *task = &baseline->self.task;
    double *x = expected + task->k;
    double *result = x + task->k;
    double *hidden = result + task->k;
    for (int64_t i = 0; i < task->k; i++) {
        expected[i] = 0;
        x[i] = load_number(SMM_TYPE_BF16, work->values[TOKENS].a.codes, (token * task->k + i) % CYCLE_LENGTH);
    }
    for (int64_t route = token * task->top_k; route < (token + 1) * task->top_k; route++) {
        if (!project(baseline, GATE_UP, work->ids[route], x, hidden)) {
            return false;
        }
        for (int64_t i = 0; i < task->n; i++) {
            hidden[i] *= hidden[task->n + i] / (1 + exp(-hidden[i]));
        }
        if (!project(baseline, DOWN, work->ids[route], hidden, result)) {
            return false;
        }
        for (int64_t i = 0; i < task->k; i++) {
            expected[i] += work->weights[route] * result[i];
        }
    }
    return true;
}

/// Adds the squares of a token's errors to `sums[0]`, and those of its values to `sums[1]`.
static bool compare_token(const contestant *self, int64_t token, const double *expected, void *row, double sums[2]) {
    size_t row_bytes = type_bytes(self->task.out_type, self->task.k);
    if (!self->where->transfer(row, self->output + (size_t)token * row_bytes, row_bytes)) {
        return false;
    }
    for (int64_t i = 0; i < self->task.k; i++) {
        sums[0] += pow(load_number(self->task.out_type, row, i) - expected[i], 2);
        sums[1] += pow(expected[i], 2);
    }
    return true;
}

/// The reference does not round the tokens or the hidden values, so the bound is the size of their rounding.
static bool check_layers(const layer layers[LAYERS], const workload *work, outcome *out) {
    const problem *task = &out->task;
    int64_t count = task->m < CHECKED_TOKENS ? task->m : CHECKED_TOKENS;
    double sums[LAYERS][2] = {0};
    double *expected = calloc((size_t)(3 * task->k + 2 * task->n), sizeof *expected);
    bool good = expected || FAIL("out of host memory for the reference");
    for (int64_t i = 0; good && i < count; i++) {
        int64_t token = i == 0 ? 0 : i * (task->m - 1) / (count - 1);
        good = compute_token(&layers[BASELINE], work, token, expected);
        for (int j = 0; good && j < LAYERS; j++) {
            good = compare_token(&layers[j].self, token, expected, expected + task->k, sums[j]);
        }
    }
    free(expected);
    for (int j = 0; good && j < LAYERS; j++) {
        double error = sums[j][0] == 0 ? 0 : sqrt(sums[j][0] / sums[j][1]);
        double bound = layers[j].parts[DOWN].a.format.cast_type ? 0x1p-3 : 0x1p-6;
        bool matches = error <= bound;
        out->mismatched = out->mismatched || !matches;
        say(matches ? "INFO" : "ERROR", "%s %s on %" PRId64 " of %" PRId64 " tokens: relative error %.4f, bound %.4f",
            matches ? "refcheck passed for" : "Output tensor mismatch from backend", layers[j].self.label, count,
            task->m, error, bound);
    }
    return good;
}

// ---- The case ----

static bool plan_layers(const options *given, const outcome *out, layer layers[LAYERS]) {
    for (int i = 0; i < LAYERS; i++) {
        contestant *entry = &layers[i].self;
        *entry = (contestant){.id = BACKEND_SCALEMM,
                              .backend = &layer_backend,
                              .label = i == BASELINE ? "scalemm-bf16" : "scalemm",
                              .where = out->where,
                              .task = out->task};
        if (!describe_parts(given, i == BASELINE, &layers[i]) || !plan_layer(entry, given)) {
            return false;
        }
    }
    return true;
}

/// Only the experts that get a token pass through L2.
static bool count_copies(const outcome *out, layer layers[LAYERS]) {
    double needed = 0;
    for (int i = 0; i < LAYERS; i++) {
        contestant *entry = &layers[i].self;
        size_t read_bytes = (entry->layout.bytes - entry->layout.unread_bytes) / (size_t)out->task.groups *
                            (size_t)out->task.used_experts;
        entry->copies = copies_for_timing(out->where, read_bytes);
        needed += (double)contestant_bytes(entry) + (double)timing_bytes(entry) +
                  (double)layers[i].layouts[GATE_UP].scratch_bytes;
    }
    return fits_in_memory(out->where, needed);
}

static bool make_workload(const options *given, const layer *self, problem *task, workload **made) {
    workload *work = *made = calloc(1, sizeof *work);
    if (work) {
        work->ids = calloc((size_t)(task->m * task->top_k), sizeof *work->ids);
        work->weights = calloc((size_t)(task->m * task->top_k), sizeof *work->weights);
    }
    if (!work || !work->ids || !work->weights) {
        return FAIL("out of host memory");
    }
    for (int i = 0; i < PARTS; i++) {
        draw_sources(&self->parts[i], &work->values[i]);
    }
    route(given, task, work);
    return true;
}

bool run_moe(const options *given, output_file *results, outcome *out) {
    if (given->backends & ~BIT(BACKEND_SCALEMM)) {
        say("INFO", "Skipping the other back ends: only scalemm has a layer of experts");
    }
    layer layers[LAYERS] = {0};
    contestant *field[] = {&layers[QUANTIZED].self, &layers[BASELINE].self};
    timing times[LAYERS] = {0};
    workload *work = NULL;
    bool good = plan_layers(given, out, layers) && make_workload(given, layers, &out->task, &work) &&
                count_copies(out, layers) && fill_layer(&layers[QUANTIZED], work) &&
                fill_layer(&layers[BASELINE], work) && (!given->refcheck || check_layers(layers, work, out)) &&
                may_be_timed(given, out) && race(field, LAYERS, given, times);
    out->median_ms[BACKEND_SCALEMM] = times[QUANTIZED].median_ms;
    for (int i = 0; i < LAYERS; i++) {
        good = good && report(results, given, &out->task, field[i]->label, times[i]);
        out->where->release(field[i]->inputs);
        smm_plan_destroy(field[i]->state);
    }
    if (work) {
        free(work->ids);
        free(work->weights);
    }
    free(work);
    return good;
}
