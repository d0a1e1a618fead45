#include "suites.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "case.h"
#include "messages.h"
#include "numbers.h"

#define MAX_SHAPES 96
#define MAX_COLUMNS 3

/// One way of doing a suite's shapes. A routine of 0 leaves the choice to the shape.
typedef struct column {
    const char *title;
    enum routine routine;
    enum backend_id backend;
} column;

typedef struct suite_traits {
    void (*set_shape)(int index, options *out);
    int shapes;
    int count;
    column columns[MAX_COLUMNS];  ///< The baseline first; those of one routine side by side.
} suite_traits;

typedef struct measurement {
    double milliseconds, tflops, peak;
} measurement;

typedef struct row {
    char shape[48];
    bool passed;
    measurement cells[MAX_COLUMNS];
} row;

static void set_skinny_shape(int index, options *out) {
    int64_t longer = INT64_C(1024) << (index % 48 / 12);
    int64_t shorter = INT64_C(64) * (1 + index % 12 / 3);
    out->m = index < 48 ? longer : shorter;
    out->n = index < 48 ? shorter : longer;
    out->k = INT64_C(512) << (index % 3);
}

/// The shapes of torchao's padding benchmark, smallest first so that --limit gives a quick run.
static void set_padding_shape(int index, options *out) {
    static const int64_t mkn[][3] = {{65, 253, 4096},      {1023, 1029, 2512}, {511, 769, 7504},   {127, 4097, 12288},
                                     {32769, 15, 15024},   {4095, 511, 10000}, {2047, 3073, 8192}, {8193, 2501, 5008},
                                     {16385, 1025, 25008}, {9217, 8191, 20480}};
    out->m = mkn[index][0];
    out->k = mkn[index][1];
    out->n = mkn[index][2];
    out->uniform = 1;
    out->row_major_b = out->routine == ROUTINE_MM_BF16;
}

/// DeepSeek-V3's six dense layers at five batch sizes, then its two expert layers at three loads.
static void set_deepseek_shape(int index, options *out) {
    static const int64_t nk[][2] = {{4096, 7168},  {7168, 2048}, {2112, 7168},
                                    {24576, 1536}, {32768, 512}, {7168, 16384}};
    static const int64_t dense_rows[] = {16, 64, 128, 512, 4096};
    static const int64_t groups_and_rows[][2] = {{32, 256}, {8, 4096}, {4, 8192}};
    int grouped = index - (int)(COUNT_OF(nk) * COUNT_OF(dense_rows));
    int layer = grouped < 0 ? index % (int)COUNT_OF(nk) : grouped % 2;
    out->routine = grouped < 0 ? ROUTINE_GROUPWISE : ROUTINE_GROUP_GROUPWISE;
    out->group_size = grouped < 0 ? 1 : groups_and_rows[grouped / 2][0];
    out->m = grouped < 0 ? dense_rows[index / (int)COUNT_OF(nk)] : groups_and_rows[grouped / 2][1];
    out->n = nk[layer][0];
    out->k = nk[layer][1];
}

// clang-format off
static const suite_traits suites[] = {
    [SUITE_SKINNY_GELU] = {set_skinny_shape, 96, 2, {{"cuBLASLt, tanh GELU", ROUTINE_MATMUL_GELU, BACKEND_CUBLAS},
                                                     {"scalemm, erf GELU", ROUTINE_MATMUL_GELU, BACKEND_SCALEMM}}},
    [SUITE_PADDING] = {set_padding_shape, 10, 3, {{"plain bf16 (cuBLASLt)", ROUTINE_MM_BF16, BACKEND_CUBLAS},
                                                  {"padded bf16 (scalemm)", ROUTINE_MM_BF16, BACKEND_SCALEMM},
                                                  {"FP8 (scalemm)", ROUTINE_MATMUL_FP8, BACKEND_SCALEMM}}},
    [SUITE_DEEPSEEK] = {set_deepseek_shape, 36, 2, {{"cuBLASLt", 0, BACKEND_CUBLAS}, {"scalemm", 0, BACKEND_SCALEMM}}},
};
// clang-format on

/// Runs the case behind the columns from `first` to `end`, and fills their cells.
static bool run_columns(const suite_traits *suite, int first, int end, options *chosen, output_file *results,
                        row *out) {
    outcome result;
    for (int i = first; i < end; i++) {
        chosen->backends |= BIT(suite->columns[i].backend);
    }
    bool good = run_case(chosen, results, &result);
    if (!good) {
        say_case_failed(repro_command(chosen));
    }
    out->passed = out->passed && good && !result.mismatched;
    for (int i = first; i < end; i++) {
        double milliseconds = result.median_ms[suite->columns[i].backend];
        if (milliseconds > 0) {
            int bits = type_bits(multiplied_type(&result.task.a));
            out->cells[i] = (measurement){milliseconds, tflops(&result.task, milliseconds),
                                          peak_tflops(&result.where->device, bits)};
        }
    }
    return good;
}

static int run_shape(const suite_traits *suite, int index, const options *given, output_file *results, row *out) {
    int failures = 0;
    *out = (row){.passed = true};
    for (int first = 0, end = 0; first < suite->count; first = end) {
        while (end < suite->count && suite->columns[end].routine == suite->columns[first].routine) {
            end++;
        }
        options chosen = *given;
        chosen.routine = suite->columns[first].routine;
        chosen.refcheck = 1;
        suite->set_shape(index, &chosen);
        snprintf(out->shape, sizeof out->shape, "%6" PRId64 " %6" PRId64 " %6" PRId64 " %6" PRId64, chosen.group_size,
                 chosen.m, chosen.n, chosen.k);
        failures += !run_columns(suite, first, end, &chosen, results, out);
    }
    return failures;
}

// ---- The closing table ----

/// 0 if either time is missing.
static double speed_up(const row *line, int baseline, int index) {
    return line->cells[index].milliseconds > 0 ? line->cells[baseline].milliseconds / line->cells[index].milliseconds
                                               : 0;
}

static void print_number(int width, int digits, double value) {
    if (value > 0) {
        printf(" %*.*f", width, digits, value);
    } else {
        printf(" %*s", width, "-");
    }
}

static void print_rows(const suite_traits *suite, const row *rows, int count, int baseline) {
    printf("\n%33s", "");
    for (int i = 0; i < suite->count; i++) {
        printf(" | %-*s", i + 1 < suite->count ? 33 : 0, suite->columns[i].title);
    }
    printf("\n%6s %6s %6s %6s check", "groups", "m", "n", "k");
    for (int i = 0; i < suite->count; i++) {
        printf(" | %10s %7s %5s %8s", "us", "TFLOPS", "%peak", "speed-up");
    }
    for (const row *line = rows; line < rows + count; line++) {
        printf("\n%s %5s", line->shape, line->passed ? "pass" : "FAIL");
        for (int i = 0; i < suite->count; i++) {
            const measurement *cell = &line->cells[i];
            printf(" |");
            print_number(10, 2, 1e3 * cell->milliseconds);
            print_number(7, cell->tflops < 1 ? 3 : 1, cell->tflops);
            print_number(5, 1, cell->peak > 0 ? 100 * cell->tflops / cell->peak : 0);
            print_number(8, 2, speed_up(line, baseline, i));
        }
    }
    printf("\n\n");
}

static void print_means(const suite_traits *suite, const row *rows, int count, int baseline, int index) {
    double ratios[MAX_SHAPES];
    size_t known = 0;
    double sum = 0;
    double logarithms = 0;
    for (int i = 0; i < count; i++) {
        double ratio = speed_up(&rows[i], baseline, index);
        if (ratio > 0) {
            ratios[known++] = ratio;
            sum += ratio;
            logarithms += log(ratio);
        }
    }
    if (known) {
        printf("Speed-up of %s over %s, on %zu shapes: mean %.3f, geometric mean %.3f, median %.3f\n",
               suite->columns[index].title, suite->columns[baseline].title, known, sum / (double)known,
               exp(logarithms / (double)known), median(ratios, known));
    }
}

static void print_table(const suite_traits *suite, const row *rows, int count) {
    int baseline = suite->count - 1;  // The first column that has any time.
    int passed = 0;
    for (const row *line = rows; line < rows + count; line++) {
        passed += line->passed;
        for (int i = 0; i < baseline; i++) {
            baseline = line->cells[i].milliseconds > 0 ? i : baseline;
        }
    }
    print_rows(suite, rows, count, baseline);
    if (baseline > 0) {
        printf("There are no times for %s, the usual baseline.\n", suite->columns[0].title);
    }
    for (int i = baseline + 1; i < suite->count; i++) {
        print_means(suite, rows, count, baseline, i);
    }
    printf("%d of %d shapes passed\n", passed, count);
}

int run_suite(const options *given, output_file *results) {
    const suite_traits *suite = &suites[given->suite];
    int count = given->limit && given->limit < suite->shapes ? (int)given->limit : suite->shapes;
    int failures = 0;
    row rows[MAX_SHAPES];
    for (int i = 0; i < count; i++) {
        say("INFO", "Shape %d of %d", i + 1, count);
        failures += run_shape(suite, i, given, results, &rows[i]);
    }
    print_table(suite, rows, count);
    return failures;
}
