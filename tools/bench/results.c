#include "results.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "messages.h"
#include "numbers.h"
#include "testlist.h"

static const char header[] =
    "routine,median_time,std_time,tflops,tb_per_sec,backend,page_size,batch_size,s_qo,s_kv,num_qo_heads,num_kv_heads,"
    "head_dim_qk,head_dim_vo,head_dim_ckv,head_dim_kpe,causal,q_dtype,kv_dtype,avg_actual_seq_len,"
    "random_actual_seq_len,m,n,k,group_size,tile_size,scale_major_mode,out_dtype,mma_sm,use_128x4_sf_layout,num_tokens,"
    "hidden_size,intermediate_size,num_experts,top_k,n_group,topk_group,routed_scaling_factor,local_expert_offset,"
    "local_num_experts,tile_tokens_dim,routing_method,use_shuffled_weight,weight_layout,use_routing_bias,"
    "use_routing_scales_on_input,input_dtype,weight_dtype,gated_act,cutlass_variant,quantized_input,tp_size,tp_rank,"
    "ep_size,ep_rank,refcheck,no_cuda_graph,allow_output_mismatch,random_seed,case_tag,generate_repro_command,"
    "repro_command\n";

/// A column's value: `text` if there is one, else `real` if `is_real`, else `whole`.
typedef struct cell {
    const char *column;
    bool omitted;
    bool is_real;
    const char *text;
    double real;
    int64_t whole;
} cell;

bool close_results(output_file *results) {
    bool is_empty = results->path && !results->started && !results->holds_old;
    bool good = !is_empty || write_output(results, header, strlen(header));
    return close_output(results) && good;
}

static void write_text(FILE *file, const char *text) {
    // A spreadsheet runs a cell that starts with one of these, even after blanks, unless an apostrophe leads.
    size_t blanks = strspn(text, " \t\r\n");
    bool is_formula = (text[blanks] && strchr("=+-@", text[blanks])) || *text == '\t' || *text == '\r';
    const char *quote = strpbrk(text, ",;\"\t\r\n") ? "\"" : "";
    fprintf(file, "%s%s", quote, is_formula ? "'" : "");
    for (; *text; text++) {
        if (*text == '"') {
            putc('"', file);
        }
        putc(*text, file);
    }
    fputs(quote, file);
}

static void write_cell(FILE *file, const cell *value) {
    if (value->text) {
        write_text(file, value->text);
    } else if (value->is_real) {
        fprintf(file, "%.7g", value->real);
    } else {
        fprintf(file, "%" PRId64, value->whole);
    }
}

static bool write_row(output_file *results, const cell *cells, size_t count) {
    char *text = NULL;
    size_t size = 0;
    FILE *row = open_memstream(&text, &size);
    if (!row) {
        return FAIL("out of host memory");
    }
    fputs(results->started ? "" : header, row);
    for (const char *column = header; *column;) {
        size_t length = strcspn(column, ",\n");
        for (const cell *each = cells; each < cells + count; each++) {
            if (!each->omitted && strlen(each->column) == length && strncmp(each->column, column, length) == 0) {
                write_cell(row, each);
            }
        }
        putc(column[length], row);
        column += length + 1;
    }
    bool good = fclose(row) == 0 ? write_output(results, text, size) : FAIL("out of host memory");
    free(text);
    return good;
}

const char *repro_command(const options *given) {
    static const char program[] = "scalemm-bench ";
    // Room for a line of nothing but apostrophes, each of which quoting makes four bytes.
    static char command[5 * MAX_LINE_BYTES];
    memcpy(command, program, sizeof program);
    format_case(given, command + strlen(program), sizeof command - strlen(program));
    return command;
}

double tflops(const problem *task, double milliseconds) {
    return problem_flops(task) / (1e9 * milliseconds);
}

static const char *boolean(int64_t value) {
    return value ? "True" : "False";
}

bool report(output_file *results, const options *given, const problem *task, const char *label, timing time) {
    double terabytes_per_s = problem_bytes(task) / (1e9 * time.median_ms);
    say("PERF",
        "%-15s:: median time %.3f ms; std %.3f ms; achieved tflops %.3f TFLOPs/sec; achieved tb_per_sec %.3f TB/sec",
        label, time.median_ms, time.deviation_ms, tflops(task, time.median_ms), terabytes_per_s);
    if (given->verbose) {
        say("INFO", "%s takes %.2f us, deviation %.2f us", label, 1e3 * time.median_ms, 1e3 * time.deviation_ms);
    }
    if (!results->path) {
        return true;
    }
    bool groupwise = given->routine == ROUTINE_GROUPWISE || given->routine == ROUTINE_GROUP_GROUPWISE;
    bool grouped = task->grouping == SMM_GROUPING_OFFSETS || task->grouping == SMM_GROUPING_MASKED;
    const char *recorded = given->repro_command ? given->repro_command : "";
    char variant[256];
    format_variant(given, variant, sizeof variant);
    const cell cells[] = {
        {"routine", .text = routine_names[given->routine]},
        {"median_time", .is_real = true, .real = time.median_ms},
        {"std_time", .is_real = true, .real = time.deviation_ms},
        {"tflops", .is_real = true, .real = tflops(task, time.median_ms)},
        {"tb_per_sec", .is_real = true, .real = terabytes_per_s},
        {"backend", .text = label},
        {"batch_size", task->grouping != SMM_GROUPING_BATCHED, .whole = task->groups},
        {"m", .whole = task->m},
        {"n", .whole = task->n},
        {"k", .whole = task->k},
        {"group_size", !grouped, .whole = task->groups},
        {"tile_size", !groupwise, .whole = given->tile_size},
        {"scale_major_mode", !groupwise, .text = scale_major_names[given->scale_major_mode]},
        {"out_dtype", .text = type_name(task->out_type)},
        {"mma_sm", !groupwise, .whole = given->mma_sm},
        {"use_128x4_sf_layout", given->routine != ROUTINE_MM_FP4, .text = boolean(given->use_128x4_sf_layout)},
        {"num_tokens", task->grouping != SMM_GROUPING_MASKED, .whole = task->groups * task->used_rows},
        {"top_k", !task->top_k, .whole = task->top_k},
        {"input_dtype", .text = type_name(task->top_k ? multiplied_type(&task->a) : task->a.format.type)},
        {"weight_dtype", .text = type_name(task->b.format.type)},
        {"cutlass_variant", .text = variant},
        {"refcheck", .text = boolean(given->refcheck)},
        {"no_cuda_graph", .text = boolean(given->no_cuda_graph)},
        {"allow_output_mismatch", .text = boolean(given->allow_output_mismatch)},
        {"random_seed", .whole = given->random_seed},
        {"case_tag", .text = given->case_tag ? given->case_tag : "None"},
        {"generate_repro_command", .text = boolean(given->generate_repro_command)},
        {"repro_command", .text = given->generate_repro_command ? repro_command(given) : recorded},
    };
    return write_row(results, cells, COUNT_OF(cells));
}
