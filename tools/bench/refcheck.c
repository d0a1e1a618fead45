#include "refcheck.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "messages.h"
#include "numbers.h"

/// A problem is checked whole up to these sizes.
#define WHOLE_PRODUCTS 0x1p26
#define WHOLE_ELEMENTS 0x1p20

#define SAMPLED_GROUPS 4
#define SAMPLED_ROWS 64
#define SAMPLED_COLUMNS 128

/// Over fewer elements, a cosine says more about luck than about the result.
#define LEAST_COSINE_ELEMENTS 256

typedef struct sample {
    int64_t count;
    int64_t *index;
} sample;

typedef struct element {
    double value;        ///< Before the activation.
    double norm;         ///< Of its K products.
    double unquantized;  ///< From the sources; only where a cosine is wanted.
} element;

struct reference {
    sample groups, rows, columns;
    element *elements;
};

/// Picks at most `most` of 0..extent: an eighth at each edge, and one at random from each stretch between.
static bool choose_sample(int64_t extent, int64_t most, uint64_t *random, sample *out) {
    out->count = extent < most ? extent : most;
    out->index = calloc((size_t)out->count, sizeof *out->index);
    if (!out->index) {
        return FAIL("out of host memory");
    }
    int64_t edge = divide_up(out->count, 8);
    int64_t stretches = out->count - 2 * edge;
    for (int64_t i = 0; i < out->count; i++) {
        if (i < edge || i >= edge + stretches) {
            out->index[i] = i < edge ? i : extent - out->count + i;
        } else {
            int64_t start = (i - edge) * (extent - 2 * edge) / stretches;
            int64_t end = (i - edge + 1) * (extent - 2 * edge) / stretches;
            out->index[i] = edge + start + (int64_t)(next_random(random) % (uint64_t)(end - start));
        }
    }
    return true;
}

// ---- Reading operands ----

/// The sampled rows of one operand in one group, decoded.
typedef struct reader {
    const contestant *from;
    const operand *which;
    const operand_layout *layout;
    const cycle *values;
    const sample *rows;
    float *sources;  ///< The cycle, decoded.
    char *scales;
    unsigned char *row;
    double *real;  ///< rows->count x k, as are these:
    float *unquantized;
} reader;

static bool open_reader(reader *self) {
    const operand *which = self->which;
    size_t k = (size_t)self->from->task.k;
    size_t scales_bytes = type_bytes(which->format.scales.type, which->scale_count);
    self->sources = calloc(CYCLE_LENGTH, sizeof *self->sources);
    self->scales = malloc(scales_bytes + 1);
    self->row = malloc(k);
    self->real = calloc((size_t)self->rows->count * k, sizeof *self->real);
    self->unquantized = calloc((size_t)self->rows->count * k, sizeof *self->unquantized);
    if (!self->sources || !self->scales || !self->row || !self->real || !self->unquantized) {
        return FAIL("out of host memory for the reference");
    }
    for (int i = 0; i < CYCLE_LENGTH; i++) {
        double value = load_number(which->source.type, self->values->codes, i);
        self->sources[i] = (float)(which->format.cast_type ? round_to(which->format.cast_type, value) : value);
    }
    return !scales_bytes ||
           self->from->where->transfer(self->scales, self->from->inputs + self->layout->scales, scales_bytes);
}

static void close_reader(reader *self) {
    free(self->sources);
    free(self->scales);
    free(self->row);
    free(self->real);
    free(self->unquantized);
}

static int64_t scale_index(const smm_scales *scales, int64_t blocks, int64_t row, int64_t block) {
    int64_t r = scales->block_rows ? row / scales->block_rows : 0;
    int64_t tiles = divide_up(blocks, 4);
    if (scales->layout == SMM_SCALES_TILED_128X4) {
        return (r / 128 * tiles + block / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 + block % 4;
    }
    if (scales->layout == SMM_SCALES_TILED_8X4) {
        return (r / 8 * tiles + block / 4) * 32 + r % 8 * 4 + block % 4;
    }
    return r * scales->row_stride + block * scales->k_stride;
}

static bool read_quantized_row(reader *self, const double *decoded, int64_t group, int64_t row, double *out) {
    const smm_operand *format = &self->which->format;
    int64_t k = self->from->task.k;
    size_t offset =
        self->layout->data + type_bytes(format->type, group * format->group_stride + row * format->row_stride);
    if (!self->from->where->transfer(self->row, self->from->inputs + offset, type_bytes(format->type, k))) {
        return false;
    }
    int64_t block_k = format->scales.block_k ? format->scales.block_k : k;
    int64_t blocks = divide_up(k, block_k);
    for (int64_t block = 0; block < blocks; block++) {
        int64_t index = group * format->scales.group_stride + scale_index(&format->scales, blocks, row, block);
        double scale = load_number(format->scales.type, self->scales, index);
        for (int64_t i = block * block_k; i < k && i < (block + 1) * block_k; i++) {
            out[i] =
                scale * decoded[format->type == SMM_TYPE_E2M1 ? (self->row[i / 2] >> (i % 2 * 4)) & 15 : self->row[i]];
        }
    }
    return true;
}

static bool read_group(reader *self, int64_t group) {
    const operand *which = self->which;
    int64_t k = self->from->task.k;
    bool is_quantized = which->format.type != which->source.type;
    double decoded[256] = {0};
    for (int code = 0; is_quantized && code < 256; code++) {
        decoded[code] = load_number(which->format.type, &(unsigned char){(unsigned char)code}, 0);
    }
    for (int64_t i = 0; i < self->rows->count; i++) {
        int64_t start = cycle_position(which, group, self->rows->index[i]);
        for (int64_t j = 0; j < k; j++) {
            self->real[i * k + j] = self->unquantized[i * k + j] =
                self->sources[(start + j * which->source.column_stride) % CYCLE_LENGTH];
        }
        if (is_quantized && !read_quantized_row(self, decoded, group, self->rows->index[i], self->real + i * k)) {
            return false;
        }
    }
    return true;
}

// ---- The product ----

static element multiply(const reader *a, int64_t row, const reader *b, int64_t column) {
    const problem *task = &a->from->task;
    int64_t k = task->k;
    double sum = 0;
    double squares = 0;
    double unquantized = 0;
    for (int64_t i = 0; i < k; i++) {
        double product = a->real[row * k + i] * b->real[column * k + i];
        sum += product;
        squares += product * product;
    }
    for (int64_t i = 0; task->least_cosine > 0 && i < k; i++) {
        unquantized += (double)a->unquantized[row * k + i] * b->unquantized[column * k + i];
    }
    double alpha = a->from->values->alpha;
    double bias = task->has_bias ? a->sources[b->rows->index[column] % CYCLE_LENGTH] : 0;
    return (element){alpha * sum + bias, alpha * sqrt(squares), unquantized};
}

static bool compute(const contestant *from, reference *out) {
    reader a = {.from = from,
                .which = &from->task.a,
                .layout = &from->layout.a,
                .values = &from->values->a,
                .rows = &out->rows};
    reader b = {.from = from,
                .which = &from->task.b,
                .layout = &from->layout.b,
                .values = &from->values->b,
                .rows = &out->columns};
    element *next = out->elements =
        calloc((size_t)(out->groups.count * out->rows.count * out->columns.count), sizeof *next);
    bool good = (next || FAIL("out of host memory for the reference")) && open_reader(&a) && open_reader(&b);
    for (int64_t g = 0; good && g < out->groups.count; g++) {
        good = read_group(&a, out->groups.index[g]) && read_group(&b, out->groups.index[g]);
        for (int64_t i = 0; good && i < out->rows.count * out->columns.count; i++) {
            *next++ = multiply(&a, i / out->columns.count, &b, i % out->columns.count);
        }
    }
    close_reader(&a);
    close_reader(&b);
    return good;
}

bool make_reference(const contestant *from, reference **out) {
    const problem *task = &from->task;
    double elements = (double)(task->groups * task->used_rows * task->n);
    double decoded = (double)(task->groups * (task->used_rows + task->n) * task->k);
    bool whole = elements <= WHOLE_ELEMENTS && elements * (double)task->k + 8 * decoded <= WHOLE_PRODUCTS;
    uint64_t random = ~task->a.seed;
    reference *made = *out = calloc(1, sizeof *made);
    return (made || FAIL("out of host memory")) &&
           choose_sample(task->groups, whole ? task->groups : SAMPLED_GROUPS, &random, &made->groups) &&
           choose_sample(task->used_rows, whole ? task->used_rows : SAMPLED_ROWS, &random, &made->rows) &&
           choose_sample(task->n, whole ? task->n : SAMPLED_COLUMNS, &random, &made->columns) && compute(from, made);
}

void free_reference(reference *expected) {
    if (expected) {
        free(expected->groups.index);
        free(expected->rows.index);
        free(expected->columns.index);
        free(expected->elements);
        free(expected);
    }
}

// ---- Comparing ----

typedef struct tally {
    int64_t checked, wrong;
    double worst;  ///< The largest error, as a share of its bound.
    double dot, out_squares, unquantized_squares;
    char first_wrong[256];
} tally;

static double activate(smm_activation activation, double x) {
    if (activation == SMM_ACTIVATION_GELU_TANH) {
        return 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    }
    return activation == SMM_ACTIVATION_GELU ? 0.5 * x * (1 + erf(x * M_SQRT1_2)) : x;
}

/// The c of the bound. Everything of 8 bits or fewer may meet on FP8 tensor cores, except NVFP4.
static double summing_error(const contestant *self) {
    const operand *a = &self->task.a;
    bool fp8_cores = is_gpu(self->where) && type_bits(multiplied_type(a)) <= 8 && !a->has_global_scale;
    return fp8_cores ? 0x1p-9 : 0x1p-13;
}

static void compare_row(const reference *expected, const contestant *self, int64_t group, int64_t row, const void *out,
                        tally *total) {
    for (int64_t j = 0; j < expected->columns.count; j++) {
        const element *each = &expected->elements[total->checked++];
        int64_t column = expected->columns.index[j];
        double got = load_number(self->task.out_type, out, column);
        double wanted = activate(self->task.activation, each->value);
        double bound =
            unit_in_last_place(self->task.out_type, wanted) + summing_error(self) * (fabs(wanted) + each->norm);
        double error = fabs(got - wanted);
        if (!(error <= bound) && total->wrong++ == 0) {  // Written so that NaN fails.
            append(total->first_wrong, sizeof total->first_wrong,
                   "group %" PRId64 ", row %" PRId64 ", column %" PRId64 " is %.9g but should be within %.3g of %.9g",
                   group, row, column, got, bound, wanted);
        }
        total->worst = fmax(total->worst, error / bound);
        total->dot += got * each->unquantized;
        total->out_squares += got * got;
        total->unquantized_squares += each->unquantized * each->unquantized;
    }
}

static bool judge(const reference *expected, const contestant *self, const tally *total) {
    const problem *task = &self->task;
    char scope[256] = "";
    if (total->checked == task->groups * task->used_rows * task->n) {
        append(scope, sizeof scope, "all %" PRId64 " elements", total->checked);
    } else {
        append(scope, sizeof scope, "%" PRId64 " of %" PRId64 " rows by %" PRId64 " of %" PRId64 " columns",
               expected->rows.count, task->used_rows, expected->columns.count, task->n);
        if (task->groups > 1) {
            append(scope, sizeof scope, " in %" PRId64 " of %" PRId64 " groups", expected->groups.count, task->groups);
        }
        append(scope, sizeof scope, ", edges included");
    }
    if (total->wrong) {
        say("ERROR", "Output tensor mismatch from backend %s: %" PRId64 " wrong among %s; %s", self->label,
            total->wrong, scope, total->first_wrong);
        return false;
    }
    char cosine_text[64] = "";
    if (task->least_cosine > 0 && total->checked >= LEAST_COSINE_ELEMENTS) {
        double cosine = total->dot / sqrt(total->out_squares * total->unquantized_squares);
        if (!(cosine > task->least_cosine)) {
            say("ERROR",
                "Output tensor mismatch from backend %s: its cosine with the unquantised product is %.4f but must "
                "be above %.2f",
                self->label, cosine, task->least_cosine);
            return false;
        }
        append(cosine_text, sizeof cosine_text, "; cosine %.4f > %.2f", cosine, task->least_cosine);
    }
    say("INFO", "refcheck passed for %s on %s: worst error %.2f of the bound%s", self->label, scope, total->worst,
        cosine_text);
    return true;
}

bool check_output(const reference *expected, const contestant *self, bool *matches) {
    const problem *task = &self->task;
    size_t row_bytes = type_bytes(task->out_type, task->n);
    void *out = malloc(row_bytes);
    tally total = {0};
    bool good = out || FAIL("out of host memory");
    for (int64_t i = 0; good && i < expected->groups.count * expected->rows.count; i++) {
        int64_t group = expected->groups.index[i / expected->rows.count];
        int64_t row = expected->rows.index[i % expected->rows.count];
        good = self->where->transfer(out, self->output + (size_t)(group * task->m + row) * row_bytes, row_bytes);
        if (good) {
            compare_row(expected, self, group, row, out, &total);
        }
    }
    free(out);
    *matches = good && judge(expected, self, &total);
    return good;
}
