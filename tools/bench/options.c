#include "options.h"

#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "messages.h"
#include "scalemm.h"

// clang-format off
const char *const routine_names[] = {
    "", "gemm_fp8_nt_groupwise", "group_gemm_fp8_nt_groupwise", "bmm_fp8", "mm_fp4", "grouped_gemm_nt_masked",
    "mm_mxfp8", "mm_bf16", "matmul_gelu", "matmul_fp8", "weight_only", "moe", NULL};
const char *const backend_names[] = {
    "", "scalemm", "portable", "cpu", "cublas", "cudnn", "cublaslt", "cutlass", "trtllm", "trtllm_low_latency", "tgv",
    "cute-dsl", "cutile", "b12x", "tinygemm", "auto", NULL};
// clang-format on
const char *const dtype_names[] = {"", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16", "float32", NULL};
const char *const scale_major_names[] = {"", "MN", "K", NULL};
static const char *const weight_names[] = {"", "nvfp4", "mxfp4", "mxfp8", "fp8_row", "fp8_128x128", NULL};
static const char *const device_names[] = {"", "auto", "cpu", "cuda", NULL};
static const char *const suite_names[] = {"", "skinny-gelu", "padding", "deepseek", NULL};

typedef enum flag_kind { SWITCH, COUNTED, NUMBER, CHOICE, CHOICES, TEXT } flag_kind;

/// Where a flag has an effect: BIT(routine) for each routine, or one of these.
#define ANY_ROUTINE INT64_C(0xFFFF)
#define NO_ROUTINE INT64_C(0)
#define WHOLE_RUN BIT(16)
#define GROUPWISE (BIT(ROUTINE_GROUPWISE) | BIT(ROUTINE_GROUP_GROUPWISE))
#define FOUR_BIT (BIT(ROUTINE_MM_FP4) | BIT(ROUTINE_MASKED))
#define QUANTIZED_B (BIT(ROUTINE_WEIGHT_ONLY) | BIT(ROUTINE_MOE))
#define TYPED_A (ANY_ROUTINE & ~BIT(ROUTINE_MM_FP4))
#define TYPED_B (TYPED_A & ~QUANTIZED_B)

typedef struct flag {
    const char *name;
    size_t offset;
    int64_t scope;
    const char *help;
    const char *const *choices;
    int64_t least, most;
    flag_kind kind;
    char letter;
    bool is_variant;  ///< It changes what is timed, and has no column in the results file.
} flag;

#define FLAG(field, flag_kind, where, ...) \
    { .name = #field, .offset = offsetof(options, field), .kind = (flag_kind), .scope = (where), .help = __VA_ARGS__ }
#define SIZE .least = 1, .most = INT32_MAX
#define VARIANT .is_variant = true

static const flag flags[] = {
    FLAG(routine, CHOICE, ANY_ROUTINE, "the product to run", .choices = routine_names, .letter = 'R'),
    FLAG(m, NUMBER, ANY_ROUTINE, "rows of A, in each group", SIZE),
    FLAG(n, NUMBER, ANY_ROUTINE, "columns of the result", SIZE),
    FLAG(k, NUMBER, ANY_ROUTINE, "length of each sum", SIZE),
    FLAG(batch_size, NUMBER, BIT(ROUTINE_BMM_FP8), "matrices in a batch (1)", SIZE),
    FLAG(group_size, NUMBER, BIT(ROUTINE_GROUP_GROUPWISE) | BIT(ROUTINE_MASKED) | BIT(ROUTINE_MOE),
         "number of groups or experts (1)", SIZE),
    FLAG(masked_m, NUMBER, BIT(ROUTINE_MASKED), "rows in use in each masked group (all)", SIZE),
    FLAG(top_k, NUMBER, BIT(ROUTINE_MOE), "experts that each token takes (1)", .least = 1, .most = SMM_MOE_MAX_TOP_K),
    FLAG(skew, NUMBER, BIT(ROUTINE_MOE), "how much the router favours some experts, in percent (30)", .most = 1000,
         VARIANT),
    FLAG(tile_size, NUMBER, GROUPWISE, "side of a scale block, a multiple of 16 (128)", SIZE),
    FLAG(input_dtype, CHOICE, TYPED_A, "type of A (the routine's own)", .choices = dtype_names),
    FLAG(mat2_dtype, CHOICE, TYPED_B, "type of B (the routine's own)", .choices = dtype_names),
    FLAG(out_dtype, CHOICE, ANY_ROUTINE, "type of the result (bfloat16, or a 16-bit A's)", .choices = dtype_names),
    FLAG(weight_format, CHOICE, QUANTIZED_B, "format of B in weight_only and moe (nvfp4)", .choices = weight_names,
         VARIANT),
    FLAG(plain_weights, SWITCH, QUANTIZED_B, "do not pack B in weight_only and moe, as a layer would", VARIANT),
    FLAG(scale_major_mode, CHOICE, GROUPWISE, "the scales' contiguous axis (MN)", .choices = scale_major_names),
    FLAG(use_128x4_sf_layout, SWITCH, FOUR_BIT | BIT(ROUTINE_MM_MXFP8), "tile A's scales 128x4 in mm_fp4, not 8x4"),
    FLAG(use_nvfp4, SWITCH, FOUR_BIT, "NVFP4 operands (the default)"),
    FLAG(use_mxfp4, SWITCH, FOUR_BIT, "MXFP4 operands", VARIANT),
    FLAG(bias, SWITCH, BIT(ROUTINE_MM_BF16), "add a bias in mm_bf16", VARIANT),
    FLAG(row_major_b, SWITCH, BIT(ROUTINE_MM_BF16), "store B as row-major K x N in mm_bf16", VARIANT),
    FLAG(uniform, SWITCH, ANY_ROUTINE, "draw inputs from [0, 1), not from a normal distribution", VARIANT),
    FLAG(backends, CHOICES, ANY_ROUTINE, "what to run beside scalemm", .choices = backend_names),
    FLAG(device, CHOICE, ANY_ROUTINE, "where to run (auto: a GPU if there is one)", .choices = device_names),
    FLAG(kernel, TEXT, ANY_ROUTINE, "force a kernel on the scalemm back end; --info lists them", VARIANT),
    FLAG(num_iters, NUMBER, ANY_ROUTINE, "timed samples (30)", .least = 1, .most = 1000000, .letter = 'n'),
    FLAG(dry_run_iters, NUMBER, ANY_ROUTINE, "untimed samples before them (5)", .most = 1000000, .letter = 'd'),
    FLAG(no_cuda_graph, SWITCH, ANY_ROUTINE, "time plain launches between events"),
    FLAG(random_seed, NUMBER, ANY_ROUTINE, "seed of the inputs (42)", .least = INT64_MIN, .most = INT64_MAX),
    FLAG(refcheck, SWITCH, ANY_ROUTINE, "check results against an FP64 product"),
    FLAG(allow_output_mismatch, SWITCH, ANY_ROUTINE, "report a wrong result, but time it and carry on"),
    FLAG(explain, SWITCH, ANY_ROUTINE, "print the plan"),
    FLAG(verbose, COUNTED, ANY_ROUTINE, "say more; -vv says most", .letter = 'v'),
    FLAG(case_tag, TEXT, ANY_ROUTINE, "a label for the results file"),
    FLAG(generate_repro_command, SWITCH, ANY_ROUTINE, "print and record the command that repeats each case"),
    FLAG(repro_command, TEXT, ANY_ROUTINE, "a command to record, if none is generated"),
    FLAG(output_path, TEXT, WHOLE_RUN, "write results to this CSV file"),
    FLAG(testlist, TEXT, WHOLE_RUN, "run each line of this file; other flags become its defaults"),
    FLAG(suite, CHOICE, WHOLE_RUN, "run a built-in suite", .choices = suite_names),
    FLAG(limit, NUMBER, WHOLE_RUN, "stop a suite or list after this many cases", SIZE),
    FLAG(info, SWITCH, WHOLE_RUN, "list devices, back ends and kernels"),
    FLAG(version, SWITCH, WHOLE_RUN, "print the library's version"),
    FLAG(help, SWITCH, WHOLE_RUN, "print this text", .letter = 'h'),
    FLAG(mma_sm, NUMBER, NO_ROUTINE, "FlashInfer's tuning; only recorded", .least = 1, .most = 2),
    FLAG(autotune, SWITCH, NO_ROUTINE, "FlashInfer's tuning; no effect"),
    FLAG(autotune_cache, TEXT, NO_ROUTINE, "FlashInfer's tuning; no effect"),
    FLAG(enable_pdl, SWITCH, NO_ROUTINE, "FlashInfer's tuning; no effect"),
    FLAG(use_cupti, SWITCH, NO_ROUTINE, "FlashInfer's choice of timer; no effect"),
    FLAG(use_cuda_events, SWITCH, NO_ROUTINE, "FlashInfer's choice of timer; no effect"),
};
static const flag *const flags_end = flags + COUNT_OF(flags);

options default_options(void) {
    return (options){.batch_size = 1,
                     .group_size = 1,
                     .tile_size = 128,
                     .top_k = 1,
                     .skew = 30,
                     .weight_format = WEIGHT_NVFP4,
                     .scale_major_mode = MAJOR_MN,
                     .device = DEVICE_AUTO,
                     .num_iters = 30,
                     .dry_run_iters = 5,
                     .random_seed = 42,
                     .mma_sm = 1};
}

static int64_t number_of(const options *given, const flag *which) {
    return *(const int64_t *)((const char *)given + which->offset);
}

static const char *text_of(const options *given, const flag *which) {
    return *(const char *const *)((const char *)given + which->offset);
}

static bool is_set(const options *given, const flag *which) {
    options defaults = default_options();
    return which->kind == TEXT ? text_of(given, which) != NULL : number_of(given, which) != number_of(&defaults, which);
}

static const char *list_choices(const char *const *choices) {
    static char text[512];
    text[0] = '\0';
    for (int i = 1; choices[i]; i++) {
        append(text, sizeof text, "%s%s", i > 1 ? ", " : "", choices[i]);
    }
    return text;
}

/// 0 if it is not among them.
static int find_choice(const char *const *choices, const char *name) {
    for (int i = 1; choices[i]; i++) {
        if (strcmp(choices[i], name) == 0) {
            return i;
        }
    }
    return 0;
}

// ---- Parsing ----

/// getopt_long() gives this for a word that is no flag, and FIRST_CODE + i for the long name of flags[i].
#define PLAIN_WORD 1
#define FIRST_CODE 256

typedef struct scanner {
    struct option names[COUNT_OF(flags) + 1];
    char letters[2 * COUNT_OF(flags) + 3];
} scanner;

static bool takes_value(const flag *which) {
    return which->kind != SWITCH && which->kind != COUNTED;
}

static scanner start_scan(void) {
    scanner scan = {.letters = "-:"};  // Words stay in order, and the messages are our own.
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        const flag *each = &flags[i];
        scan.names[i] =
            (struct option){each->name, takes_value(each) ? required_argument : no_argument, NULL, FIRST_CODE + (int)i};
        if (each->letter) {
            append(scan.letters, sizeof scan.letters, "%c%s", each->letter, takes_value(each) ? ":" : "");
        }
    }
    optind = 0;
    return scan;
}

static const flag *flag_of(int code) {
    for (const flag *each = flags; each < flags_end; each++) {
        if (code == FIRST_CODE + (each - flags) || (each->letter && code == each->letter)) {
            return each;
        }
    }
    return NULL;
}

/// The value that getopt_long() has just found. FlashInfer's parser also takes "-R=name".
static const char *value_of(int code, char *const *word) {
    return optarg + (code < FIRST_CODE && optarg != word[optind - 1] && *optarg == '=');
}

/// A negative number is a value, and so is text with a space, unless that lies in the value of "--name=value".
static bool looks_like_flag(const char *word) {
    return word[0] == '-' && word[1] && (word[1] < '0' || word[1] > '9') && word[strcspn(word, " =")] != ' ';
}

static bool set_value(const flag *which, const char *value, options *out) {
    void *field = (char *)out + which->offset;
    int64_t *number = field;
    if (which->kind == TEXT) {
        *(const char **)field = value;
        return true;
    }
    if (which->kind == NUMBER) {
        char *end = NULL;
        errno = 0;
        *number = strtoll(value, &end, 10);
        if (errno || end == value || *end || *number < which->least || *number > which->most) {
            return FAIL("--%s is '%.80s' but must be a whole number from %" PRId64 " to %" PRId64, which->name, value,
                        which->least, which->most);
        }
        return true;
    }
    int choice = find_choice(which->choices, value);
    *number = which->kind == CHOICES ? *number | BIT(choice) : choice;
    return choice || FAIL("--%s is '%.80s'; choose from %s", which->name, value, list_choices(which->choices));
}

static bool refuse_missing_value(const flag *which) {
    return FAIL("--%s needs a value%s%s", which->name, which->choices ? "; choose from " : "",
                which->choices ? list_choices(which->choices) : "");
}

static bool refuse_word(const char *word) {
    return FAIL("'%.80s' is neither a flag nor a flag's value; flags start with --, or are -R, -n, -d, -v or -h", word);
}

/// Says why getopt_long() has refused a word.
static bool refuse_flag(int code, const char *word) {
    const flag *which = flag_of(optopt);
    if (which) {
        return code == ':' ? refuse_missing_value(which) : FAIL("--%s takes no value", which->name);
    }
    if (optopt) {
        return refuse_word(word);
    }
    char all[1024] = "";
    char begun[sizeof all] = "";
    for (const flag *each = flags; each < flags_end; each++) {
        append(all, sizeof all, ", --%s", each->name);
        if (strncmp(each->name, word + 2, strcspn(word + 2, "=")) == 0) {
            append(begun, sizeof begun, ", --%s", each->name);
        }
    }
    return FAIL("%s flag '%.80s'; choose from %s", *begun ? "ambiguous" : "unknown", word, (*begun ? begun : all) + 2);
}

static bool apply_flag(int code, char *const *word, bool in_list, options *out) {
    const flag *which = flag_of(code);
    // FlashInfer's lists may carry an --output_path, which the outer one overrides.
    if (in_list && which->scope == WHOLE_RUN && which->offset != offsetof(options, output_path)) {
        return FAIL("--%s belongs on the command line, not in a test list", which->name);
    }
    int64_t *number = (int64_t *)((char *)out + which->offset);
    if (!takes_value(which)) {
        *number = which->kind == COUNTED && *number ? 2 : 1;
        return true;
    }
    if (optarg == word[optind - 1] && looks_like_flag(optarg)) {
        return refuse_missing_value(which);
    }
    if (which->kind == CHOICES) {
        *number = 0;
    }
    return set_value(which, value_of(code, word), out);
}

bool parse_options(int count, char *const *word, bool in_list, options *out) {
    scanner scan = start_scan();
    const flag *latest = NULL;
    bool good = true;
    int code = 0;
    for (int at = 1; good && (code = getopt_long(count, word, scan.letters, scan.names, NULL)) != -1; at = optind) {
        if (code == PLAIN_WORD) {
            good = latest && latest->kind == CHOICES ? set_value(latest, optarg, out) : refuse_word(optarg);
        } else {
            latest = flag_of(code);
            good = latest ? apply_flag(code, word, in_list, out) : refuse_flag(code, word[at]);
        }
    }
    return good && (optind >= count || refuse_word("--"));
}

bool require_case(const options *given) {
    if (!given->routine) {
        return FAIL("--routine is required; choose from %s", list_choices(routine_names));
    }
    if (!given->m || !given->n || !given->k) {
        return FAIL("--m, --n and --k are required, but%s%s%s did not appear", given->m ? "" : " --m",
                    given->n ? "" : " --n", given->k ? "" : " --k");
    }
    return true;
}

const char *foreign_routine(int count, char *const *word) {
    // Families, not "any other name", so that a misspelt GEMM is an error and not a silent skip.
    static const char *const families[] = {"Wrapper", "attention", "moe",   "norm",         "quantize", "sampling",
                                           "softmax", "top_k",     "top_p", "rope",         "_state_",  "delta_rule",
                                           "kda",     "allreduce", "_comm", "silu_and_mul", "kv_cache"};
    static const char *const other_gemms[] = {"mm_fp8", "bmm_mxfp8", "bmm_bf16", "mm_bf16_fp4", "tinygemm_bf16"};
    scanner scan = start_scan();
    const char *name = "";
    for (int code = 0; (code = getopt_long(count, word, scan.letters, scan.names, NULL)) != -1;) {
        const flag *which = flag_of(code);
        name = which && which->choices == routine_names ? value_of(code, word) : name;
    }
    if (find_choice(routine_names, name)) {
        return NULL;
    }
    bool foreign = false;
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        foreign = foreign || strstr(name, families[i]);
    }
    for (size_t i = 0; i < COUNT_OF(other_gemms); i++) {
        foreign = foreign || strcmp(name, other_gemms[i]) == 0;
    }
    return foreign ? name : NULL;
}

// ---- Printing ----

static void append_quoted(char *text, size_t capacity, const char *value) {
    append(text, capacity, "'");
    for (size_t run = strcspn(value, "'"); value[run]; run = strcspn(value, "'")) {
        append(text, capacity, "%.*s'\\''", (int)run, value);
        value += run + 1;
    }
    append(text, capacity, "%s'", value);
}

static void append_flag(char *text, size_t capacity, const options *given, const flag *which) {
    const char *gap = *text ? " " : "";
    if (which->kind == COUNTED) {
        append(text, capacity, "%s%s", gap, number_of(given, which) > 1 ? "-vv" : "-v");
        return;
    }
    append(text, capacity, "%s--%s", gap, which->name);
    if (which->kind == TEXT) {
        append(text, capacity, "=");  // Joined, because the value may start with a dash.
        append_quoted(text, capacity, text_of(given, which));
    } else if (which->kind == NUMBER) {
        append(text, capacity, " %" PRId64, number_of(given, which));
    }
    for (int i = 1; which->choices && which->choices[i]; i++) {
        if (which->kind == CHOICES ? (number_of(given, which) & BIT(i)) != 0 : number_of(given, which) == i) {
            append(text, capacity, " %s", which->choices[i]);
        }
    }
}

void format_case(const options *given, char *text, size_t capacity) {
    text[0] = '\0';
    for (const flag *each = flags; each < flags_end; each++) {
        if (each->scope != WHOLE_RUN && is_set(given, each)) {
            append_flag(text, capacity, given, each);
        }
    }
}

void format_variant(const options *given, char *text, size_t capacity) {
    text[0] = '\0';
    for (const flag *each = flags; each < flags_end; each++) {
        if (each->is_variant && (each->scope & BIT(given->routine)) && is_set(given, each)) {
            const char *name = each->kind == CHOICE ? each->choices[number_of(given, each)] : each->name;
            append(text, capacity, "%s%s", *text ? " " : "", each->kind == TEXT ? text_of(given, each) : name);
        }
    }
}

void note_idle_flags(const options *given) {
    for (const flag *each = flags; each < flags_end; each++) {
        if (!(each->scope & (WHOLE_RUN | BIT(given->routine))) && is_set(given, each)) {
            say("INFO", "--%s has no effect on %s", each->name, routine_names[given->routine]);
        }
    }
}

void print_help(void) {
    static const char *const operands[] = {"", "", " N", " NAME", " NAME...", " TEXT"};
    puts(
        "Checks and times a matrix product, beside other libraries.\n\n"
        "  scalemm-bench --routine NAME --m M --n N --k K [FLAG...]\n"
        "  scalemm-bench --testlist FILE [FLAG...]\n"
        "  scalemm-bench --suite NAME [FLAG...]\n"
        "  scalemm-bench --info\n");
    for (const flag *each = flags; each < flags_end; each++) {
        char usage[64] = "";
        if (each->letter) {
            append(usage, sizeof usage, "-%c, ", each->letter);
        }
        append(usage, sizeof usage, "--%s%s", each->name, operands[each->kind]);
        printf("  %-26s %s\n", usage, each->help);
        for (int i = 1, column = 0; each->choices && each->choices[i]; i++) {
            column += printf("%*s%s", column ? 1 : 31, "", each->choices[i]);
            if (column > 80 || !each->choices[i + 1]) {
                putchar('\n');
                column = 0;
            }
        }
    }
    puts("\nThe exit status is 0 if all went well, 1 if a case failed, and 2 if the command line was refused.");
}
