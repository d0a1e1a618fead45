#include "inputs.h"

#include <math.h>
#include <stdlib.h>

#include "messages.h"
#include "numbers.h"

// ---- Values ----

static void draw_cycle(const operand *which, cycle *out) {
    uint64_t state = which->seed;
    double amax = 0;
    for (int i = 0; i < CYCLE_LENGTH; i++) {
        double value = which->deviation > 0 ? which->deviation * random_normal(&state) : random_fraction(&state);
        out->codes[i] = encode_16_bits(which->source.type, value);
        amax = fmax(amax, fabs(value));
    }
    out->amax = round_to(which->source.type, amax);
}

static float global_scale(const operand *which, const cycle *values) {
    double largest = type_largest(which->format.scales.type) * type_largest(which->format.type);
    return which->has_global_scale ? (float)(largest / values->amax) : 1;
}

void draw_sources(const problem *task, sources *out) {
    draw_cycle(&task->a, &out->a);
    draw_cycle(&task->b, &out->b);
    out->alpha = 1 / (global_scale(&task->a, &out->a) * global_scale(&task->b, &out->b));
}

int64_t cycle_position(const operand *which, int64_t group, int64_t row) {
    // Groups start at scattered points, each aligned to 16 bytes.
    int64_t start = 8 * (group * 7919 % (CYCLE_LENGTH / 8));
    return (start + row * which->source.row_stride) % CYCLE_LENGTH;
}

// ---- Layout ----

size_t reserve_bytes(size_t *end, size_t bytes) {
    size_t start = *end;
    *end += (size_t)round_up((int64_t)bytes, BUFFER_ALIGNMENT);
    return start;
}

/// The scratch memory of one operand: its source, then one group's elements on their way to being expanded.
typedef struct scratch_layout {
    size_t source_bytes, elements, bytes;
} scratch_layout;

static scratch_layout lay_out_scratch(const problem *task, const operand *which) {
    scratch_layout layout = {.source_bytes = type_bytes(which->source.type, which->rows * task->k + CYCLE_LENGTH)};
    reserve_bytes(&layout.bytes, layout.source_bytes);
    layout.elements =
        reserve_bytes(&layout.bytes, which->expanded ? type_bytes(which->format.type, which->format.group_stride) : 0);
    return layout;
}

static operand_layout lay_out_operand(const problem *task, const operand *which, input_layout *all) {
    operand_layout layout = {.group_bytes = which->expanded
                                                ? type_bytes(SMM_TYPE_BF16, which->rows * task->k)
                                                : type_bytes(which->format.type, which->format.group_stride)};
    layout.data = reserve_bytes(&all->bytes, (size_t)task->groups * layout.group_bytes);
    layout.scales = reserve_bytes(&all->bytes, type_bytes(which->format.scales.type, which->scale_count));
    all->unread_bytes += which->packing ? all->bytes - layout.data : 0;
    layout.multiplied = which->packing ? reserve_bytes(&all->bytes, which->packed_bytes) : layout.data;
    layout.global_scale = reserve_bytes(&all->bytes, sizeof(float));
    size_t scratch = lay_out_scratch(task, which).bytes;
    all->scratch_bytes = scratch > all->scratch_bytes ? scratch : all->scratch_bytes;
    return layout;
}

input_layout lay_out_inputs(const problem *task) {
    input_layout layout = {0};
    layout.a = lay_out_operand(task, &task->a, &layout);
    layout.b = lay_out_operand(task, &task->b, &layout);
    layout.counts = reserve_bytes(&layout.bytes, (size_t)(task->groups + 1) * sizeof(int32_t));
    layout.alpha = reserve_bytes(&layout.bytes, sizeof(float));
    layout.bias = reserve_bytes(&layout.bytes, type_bytes(SMM_TYPE_BF16, task->has_bias ? task->n : 0));
    return layout;
}

// ---- Filling ----

bool repeat_bytes(const place *where, char *memory, size_t filled, size_t bytes) {
    for (; filled < bytes; filled *= 2) {
        if (!where->copy(memory + filled, memory, bytes - filled < filled ? bytes - filled : filled)) {
            return false;
        }
    }
    return true;
}

static bool write_cycle(const place *where, const cycle *values, char *memory, size_t bytes) {
    size_t first = bytes < sizeof values->codes ? bytes : sizeof values->codes;
    return where->transfer(memory, values->codes, first) && repeat_bytes(where, memory, first, bytes);
}

/// Describes one group's quantising.
static smm_quantize_desc quantize_desc(const problem *task, const operand *which) {
    smm_quantize_desc desc = {.size = sizeof desc,
                              .rows = which->rows,
                              .k = task->k,
                              .real = which->source,
                              .quantized = which->format,
                              .rule = which->rule};
    desc.quantized.group_stride = 0;
    desc.quantized.scales.group_stride = 0;
    desc.quantized.global_scale = which->has_global_scale ? SMM_GLOBAL_SCALE_DIVIDES : SMM_GLOBAL_SCALE_NONE;
    return desc;
}

static bool expand(const place *where, smm_quantize_desc desc, const smm_quantize_args *quantized, void *to) {
    // Without the global scale, every value is exact in bf16.
    desc.quantized.global_scale = SMM_GLOBAL_SCALE_NONE;
    desc.real = (smm_matrix){.type = SMM_TYPE_BF16};
    smm_dequantize_args args = {
        .size = sizeof args, .quantized = {quantized->data, quantized->scales, NULL}, .real = to};
    return library_ok(smm_dequantize(&desc, &where->device, &args, where->stream));
}

static bool quantize_groups(const place *where, const problem *task, const operand *which, const operand_layout *layout,
                            char *inputs, char *scratch) {
    smm_quantize_desc desc = quantize_desc(task, which);
    smm_quantize_info info = {.size = sizeof info};
    char *unexpanded = scratch + lay_out_scratch(task, which).elements;
    char *workspace = NULL;
    bool good = library_ok(smm_quantize_query(&desc, &where->device, &info)) &&
                (!info.workspace_bytes || where->allocate(info.workspace_bytes, &workspace));
    for (int64_t group = 0; good && group < task->groups; group++) {
        char *data = inputs + layout->data + (size_t)group * layout->group_bytes;
        const smm_scales *scales = &which->format.scales;
        smm_quantize_args args = {
            .size = sizeof args,
            .real = scratch + type_bytes(which->source.type, cycle_position(which, group, 0)),
            .data = which->expanded ? unexpanded : data,
            .scales = inputs + layout->scales + type_bytes(scales->type, group * scales->group_stride),
            .global_scale = which->has_global_scale ? (float *)(inputs + layout->global_scale) : NULL,
            .workspace = workspace,
            .workspace_bytes = info.workspace_bytes};
        good = library_ok(smm_quantize(&desc, &where->device, &args, where->stream)) &&
               (!which->expanded || expand(where, desc, &args, data));
    }
    where->release(workspace);
    return good;
}

static bool make_operand(const place *where, const problem *task, const operand *which, const operand_layout *layout,
                         const cycle *values, char *inputs) {
    float scale = which->unit_scale ? 1 : (float)(values->amax / type_largest(which->format.type));
    float global = global_scale(which, values);
    bool scale_is_given = which->scale_count && which->rule == SMM_SCALE_GIVEN;
    if (!where->transfer(inputs + layout->global_scale, &global, sizeof global) ||
        (scale_is_given && !where->transfer(inputs + layout->scales, &scale, sizeof scale))) {
        return false;
    }
    if (which->format.type == which->source.type) {  // Only the dense routines have 16-bit operands.
        return write_cycle(where, values, inputs + layout->data, layout->group_bytes);
    }
    scratch_layout sizes = lay_out_scratch(task, which);
    char *scratch = NULL;
    bool good = where->allocate(sizes.bytes, &scratch) && write_cycle(where, values, scratch, sizes.source_bytes) &&
                quantize_groups(where, task, which, layout, inputs, scratch) && where->finish();
    where->release(scratch);
    return good;
}

static bool pack_weights(const place *where, const problem *task, const operand_layout *layout, char *inputs) {
    smm_gemm_desc desc = gemm_desc(task);
    char *packed = inputs + layout->multiplied;
    char *flag = NULL;
    int32_t changed = 0;
    bool good = where->allocate(sizeof changed, &flag) && where->fill(flag, 0, sizeof changed);
    smm_pack_args args = {.size = sizeof args,
                          .data = inputs + layout->data,
                          .scales = inputs + layout->scales,
                          .packed = packed,
                          .changed = (int32_t *)flag};
    good = good && library_ok(smm_pack(&desc, &where->device, &args, where->stream)) &&
           where->transfer(&changed, flag, sizeof changed);
    where->release(flag);
    return good && (!changed || FAIL("packing would change a value of B; --plain_weights leaves it as it is"));
}

static bool write_counts(const place *where, const problem *task, char *to) {
    size_t count = (size_t)task->groups + 1;
    int32_t *counts = calloc(count, sizeof *counts);
    if (!counts) {
        return FAIL("out of host memory");
    }
    for (size_t i = 0; i < count; i++) {
        counts[i] = (int32_t)(task->grouping == SMM_GROUPING_OFFSETS ? (int64_t)i * task->m : task->used_rows);
    }
    bool good = where->transfer(to, counts, count * sizeof *counts);
    free(counts);
    return good;
}

bool make_inputs(const place *where, const problem *task, const sources *values, char *inputs) {
    input_layout layout = lay_out_inputs(task);
    // Zeros first: a peer may multiply the padding at the end of each row.
    return where->fill(inputs, 0, layout.bytes) && make_operand(where, task, &task->a, &layout.a, &values->a, inputs) &&
           make_operand(where, task, &task->b, &layout.b, &values->b, inputs) &&
           (!task->b.packing || pack_weights(where, task, &layout.b, inputs)) &&
           write_counts(where, task, inputs + layout.counts) &&
           where->transfer(inputs + layout.alpha, &values->alpha, sizeof values->alpha) &&
           (!task->has_bias ||
            write_cycle(where, &values->a, inputs + layout.bias, type_bytes(SMM_TYPE_BF16, task->n)));
}
