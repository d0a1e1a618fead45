// FlashInfer's grouped FP8 GEMM under the two signatures by which TVM calls it. Both begin
//
//     (int_workspace, float_workspace, A, B, SFA, SFB, D, m_indptr, n, k, ...
#include <inttypes.h>
#include <string.h>

#include "gemm.h"

enum { INT_WORKSPACE, FLOAT_WORKSPACE, A, B, SFA, SFB, D, M_INDPTR, N, K, SHARED_COUNT };
enum { SETTING_COUNT = 5 };

static int check_count(ffi_args args, int32_t count) {
    return args.count == count ? 0 : FFI_INVALID("the call has %d arguments but must have %d", args.count, count);
}

/// Reads (scale_granularity_m, scale_granularity_n, scale_granularity_k, scale_major_mode). mma_sm is only a hint.
static int read_settings(const TVMFFIAny *settings, ffi_gemm_form *form) {
    const ffi_types fp8 = {.allowed = FFI_FP8_TYPES};
    const ffi_types f32 = {.allowed = FFI_TYPE_BIT(SMM_TYPE_F32)};
    *form = (ffi_gemm_form){
        .a = {.name = "A", .types = fp8, .scale_name = "SFA", .scale_types = f32},
        .b = {.name = "B", .types = fp8, .scale_name = "SFB", .scale_types = f32},
        .out_name = "D",
        .out_types = {.allowed = FFI_WIDE_TYPES},
        .counts_name = "m_indptr",
        .grouping = SMM_GROUPING_OFFSETS,
    };
    ffi_text mode;
    FFI_TRY(ffi_read_int(&settings[0], "scale_granularity_m", &form->a.block_rows));
    FFI_TRY(ffi_read_int(&settings[1], "scale_granularity_n", &form->b.block_rows));
    FFI_TRY(ffi_read_int(&settings[2], "scale_granularity_k", &form->a.block_k));
    FFI_TRY(ffi_read_string(&settings[3], "scale_major_mode", mode.chars, sizeof mode.chars));
    const int64_t granularity[] = {form->a.block_rows, form->b.block_rows, form->a.block_k};
    if (granularity[0] < 1 || granularity[1] < 1 || granularity[2] < 1 || granularity[2] % 16 != 0) {
        return FFI_INVALID("the scale granularity is %s but must be positive, and a multiple of 16 along K",
                           ffi_tuple_text(granularity, 3).chars);
    }
    const bool k_major = strcmp(mode.chars, "K") == 0;
    if (!k_major && strcmp(mode.chars, "MN") != 0) {
        return FFI_INVALID("scale_major_mode is \"%s\" but must be \"K\" or \"MN\"", mode.chars);
    }
    form->b.block_k = form->a.block_k;
    form->a.scale_order = form->b.scale_order = k_major ? FFI_SCALES_K : FFI_SCALES_MN;
    return 0;
}

static int check_extent(const TVMFFIAny *value, const char *name, const ffi_tensor *b, int32_t axis) {
    int64_t extent = 0;
    FFI_TRY(ffi_read_int(value, name, &extent));
    if (b->rank == 3 && b->shape[axis] != extent) {
        return FFI_INVALID("%s is %" PRId64 " but must agree with B, whose shape is %s", name, extent,
                           ffi_shape_text(b).chars);
    }
    return 0;
}

static int run(const TVMFFIAny *args, const TVMFFIAny *settings, void *const *stream) {
    ffi_gemm_form form;
    ffi_tensor b;
    ffi_tensor ints;
    ffi_tensor floats;
    FFI_TRY(read_settings(settings, &form));
    FFI_TRY(ffi_read_tensor(&args[B], "B", &b));
    FFI_TRY(check_extent(&args[N], "n", &b, 1));
    FFI_TRY(check_extent(&args[K], "k", &b, 2));
    FFI_TRY(ffi_read_tensor(&args[INT_WORKSPACE], "int_workspace", &ints));
    FFI_TRY(ffi_read_tensor(&args[FLOAT_WORKSPACE], "float_workspace", &floats));
    FFI_TRY(ffi_require(&ints));
    FFI_TRY(ffi_require(&floats));
    const TVMFFIAny gemm_args[] = {
        [FFI_GEMM_WORKSPACE] = args[ffi_span_bytes(&ints) > ffi_span_bytes(&floats) ? INT_WORKSPACE : FLOAT_WORKSPACE],
        [FFI_GEMM_OUT] = args[D],
        [FFI_GEMM_A] = args[A],
        [FFI_GEMM_B] = args[B],
        [FFI_GEMM_A_SCALES] = args[SFA],
        [FFI_GEMM_B_SCALES] = args[SFB],
        [FFI_GEMM_COUNTS] = args[M_INDPTR],
    };
    return ffi_gemm(&form, (ffi_args){gemm_args, FFI_COUNT(gemm_args)}, stream);
}

/// (..., scale_granularity_m, scale_granularity_n, scale_granularity_k, scale_major_mode, mma_sm)
static int group_gemm_fp8_nt_groupwise(ffi_args args, TVMFFIAny *result) {
    (void)result;
    FFI_TRY(check_count(args, SHARED_COUNT + SETTING_COUNT));
    return run(args.values, args.values + SHARED_COUNT, NULL);
}
FFI_EXPORT(group_gemm_fp8_nt_groupwise)

/// (..., stream), which carries no settings: each has a symbol of its own.
static int run_on_stream(ffi_args args, int64_t granularity_m, const char *mode) {
    FFI_TRY(check_count(args, SHARED_COUNT + 1));
    const TVMFFIAny settings[SETTING_COUNT] = {ffi_int(granularity_m), ffi_int(128), ffi_int(128), ffi_string(mode),
                                               ffi_int(1)};
    const TVMFFIAny *stream = &args.values[SHARED_COUNT];
    if (stream->type_index == kTVMFFINone) {
        return run(args.values, settings, NULL);
    }
    if (stream->type_index != kTVMFFIInt && stream->type_index != kTVMFFIOpaquePtr) {
        return FFI_INVALID("stream must be a handle, an integer or None");
    }
    return run(args.values, settings, &stream->v_ptr);
}

#define EXPORT_RUN(name, granularity_m, mode)            \
    static int name(ffi_args args, TVMFFIAny *result) {  \
        (void)result;                                    \
        return run_on_stream(args, granularity_m, mode); \
    }                                                    \
    FFI_EXPORT(name)

EXPORT_RUN(grouped_gemm_fp8_run, 1, "MN")
EXPORT_RUN(grouped_gemm_fp8_run_k, 1, "K")
EXPORT_RUN(grouped_gemm_fp8_run_128_mn, 128, "MN")
EXPORT_RUN(grouped_gemm_fp8_run_128_k, 128, "K")
