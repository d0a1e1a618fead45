// The command's flags. Those that FlashInfer's benchmark has keep their names, abbreviations and meanings.
#ifndef BENCH_OPTIONS_H
#define BENCH_OPTIONS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum routine {
    ROUTINE_GROUPWISE = 1,
    ROUTINE_GROUP_GROUPWISE,
    ROUTINE_BMM_FP8,
    ROUTINE_MM_FP4,
    ROUTINE_MASKED,
    ROUTINE_MM_MXFP8,
    ROUTINE_MM_BF16,
    ROUTINE_MATMUL_GELU,
    ROUTINE_MATMUL_FP8,
    ROUTINE_WEIGHT_ONLY,
    ROUTINE_MOE,
};
/// Those after cuDNN are FlashInfer's own. They are accepted, and never run.
enum backend_id { BACKEND_SCALEMM = 1, BACKEND_PORTABLE, BACKEND_CPU, BACKEND_CUBLAS, BACKEND_CUDNN, BACKEND_CUBLASLT };
enum dtype { DTYPE_E4M3 = 1, DTYPE_E5M2, DTYPE_BF16, DTYPE_F16, DTYPE_F32 };
enum weight_format { WEIGHT_NVFP4 = 1, WEIGHT_MXFP4, WEIGHT_MXFP8, WEIGHT_FP8_ROW, WEIGHT_FP8_128X128 };
enum scale_major { MAJOR_MN = 1, MAJOR_K };
enum device_choice { DEVICE_AUTO = 1, DEVICE_CPU, DEVICE_CUDA };
enum suite { SUITE_SKINNY_GELU = 1, SUITE_PADDING, SUITE_DEEPSEEK };

/// Each list has the name of choice i at index i, after an unused entry and before a NULL.
extern const char *const routine_names[], *const backend_names[], *const dtype_names[], *const scale_major_names[];

#define BIT(index) (INT64_C(1) << (index))

/// A field for each flag. Switches are 0 or 1; a choice or size that has no default is 0 until it is given.
typedef struct options {
    int64_t routine, m, n, k, batch_size, group_size, masked_m, tile_size, top_k, skew;
    int64_t input_dtype, mat2_dtype, out_dtype, weight_format, scale_major_mode;
    int64_t use_128x4_sf_layout, use_nvfp4, use_mxfp4, bias, row_major_b, uniform, plain_weights;
    int64_t backends;  ///< BIT(backend_id) for each.
    int64_t device, num_iters, dry_run_iters, no_cuda_graph, random_seed;
    int64_t refcheck, allow_output_mismatch, generate_repro_command, explain, verbose;
    int64_t mma_sm, autotune, enable_pdl, use_cupti, use_cuda_events;
    int64_t suite, limit, info, version, help;
    const char *kernel, *case_tag, *repro_command, *autotune_cache, *testlist, *output_path;
} options;

options default_options(void);

/// Applies flags over what `out` holds. The words are as main() gets them, and text values point into them.
/// @param in_list  Refuses the flags that belong to the whole run.
bool parse_options(int count, char *const *word, bool in_list, options *out);

/// Checks that the options name one whole case.
bool require_case(const options *given);

/// The routine that these words name, if it is one of FlashInfer's that this command does not run; otherwise NULL.
const char *foreign_routine(int count, char *const *word);

/// Writes the flags that repeat a case, quoted for a shell.
void format_case(const options *given, char *text, size_t capacity);

/// Writes words that tell apart cases whose other columns in the results file are equal, such as "bias uniform".
void format_variant(const options *given, char *text, size_t capacity);

/// Prints a note for each flag that was set but changes nothing in this routine.
void note_idle_flags(const options *given);

void print_help(void);

#endif
