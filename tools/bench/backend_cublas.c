// cuBLASLt as a peer, with the first algorithm that its heuristic offers and full-precision accumulation.
//
// cuBLASLt is column-major, so it computes D^T = B * A^T: its A is our B, and its B is our A.
#include <cublasLt.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend.h"
#include "loader.h"
#include "messages.h"
#include "numbers.h"

// clang-format off
#define CUBLAS_FUNCTIONS(X) \
    X(cublasLtCreate) X(cublasLtGetVersion) X(cublasLtGetStatusString) X(cublasLtMatmul) \
    X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescSetAttribute) X(cublasLtMatmulDescDestroy) \
    X(cublasLtMatrixLayoutCreate) X(cublasLtMatrixLayoutSetAttribute) X(cublasLtMatrixLayoutDestroy) \
    X(cublasLtMatmulPreferenceCreate) X(cublasLtMatmulPreferenceSetAttribute) X(cublasLtMatmulPreferenceDestroy) \
    X(cublasLtMatmulAlgoGetHeuristic)
// clang-format on

/// What NVIDIA recommends for Hopper.
#define WORKSPACE_BYTES ((size_t)32 << 20)

static struct { CUBLAS_FUNCTIONS(FUNCTION_POINTER) } cublas;
static cublasLtHandle_t handle;

typedef struct cublas_state {
    cublasLtMatmulDesc_t desc;
    cublasLtMatrixLayout_t a, b, d;
    cublasLtMatmulPreference_t preference;
    cublasLtMatmulHeuristicResult_t choice;
    int choices;
    int64_t calls;  ///< Above 1 when each group needs its own.
} cublas_state;

static bool cublas_ok(const char *call, cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS || FAIL("%s says: %s", call, cublas.cublasLtGetStatusString(status));
}

#define CUBLAS(function, ...) cublas_ok(#function, cublas.function(__VA_ARGS__))
/// Sets an attribute of a MatmulDesc, MatrixLayout or MatmulPreference, in the type that the header demands for it.
#define SET(kind, object, attribute, type, value) \
    CUBLAS(cublasLt##kind##SetAttribute, object, attribute, &(type){value}, sizeof(type))

static bool load(void) {
    static const char *const files[] = {"libcublasLt.so.13", "libcublasLt.so.12", NULL};
    static const char *const names[] = {CUBLAS_FUNCTIONS(FUNCTION_NAME) NULL};
    return handle || load_functions(files, names, &cublas);
}

static bool cublas_probe(char *text, size_t capacity) {
    if (!load()) {
        return false;
    }
    size_t version = cublas.cublasLtGetVersion();
    snprintf(text, capacity, "cuBLASLt %zu.%zu.%zu", version / 10000, version / 100 % 100, version % 100);
    return true;
}

static bool has_block_scales(const problem *task) {
    return task->a.format.scales.type == SMM_TYPE_F32 && task->a.format.scales.block_k;
}

static bool takes_scales(const problem *task) {
    return task->a.format.scales.type == SMM_TYPE_F32;
}

static void relabel(contestant *self, const char *label, const char *meaning) {
    self->label = label;
    say("INFO", "%s is cuBLASLt %s", label, meaning);
}

/// Restates the problem in a form that cuBLASLt takes, and says so wherever that is less work than scalemm does.
static bool adapt(contestant *self, cublas_state *state) {
    problem *task = &self->task;
    if (has_block_scales(task)) {
        if (task->a.format.scales.block_k != 128) {
            return FAIL("cuBLASLt's f32 scale blocks are 128 long");
        }
        if (task->m % 4 || task->n % 4) {
            return FAIL("with block scales, cuBLASLt needs m and n to be multiples of 4");
        }
        use_block_scales(task, &task->a, 1, 128, false, 1);
        use_block_scales(task, &task->b, 128, 128, true, 4);
        state->calls = task->groups;
        if (state->calls > 1) {
            relabel(self, "cublas-loop", "called once for each group, with the sizes known to the host");
        }
    } else if (task->a.format.cast_type) {
        store_k_major(&task->a, task->a.format.cast_type, round_up(task->k, 16));
        store_k_major(&task->b, task->b.format.cast_type, round_up(task->k, 16));
        relabel(self, "cublas-precast", "on operands that were cast, padded and transposed before the timing");
    } else if (task->b.scale_count && !takes_scales(task)) {
        if (task->a.format.type == SMM_TYPE_F16) {
            return FAIL("the weights are expanded to bf16, which cuBLASLt does not multiply by f16");
        }
        task->a.expanded = task->a.scale_count != 0;
        task->b.expanded = true;
        relabel(self, "cublas-bf16", "on operands that were expanded to bf16 before the timing");
    } else if (task->activation == SMM_ACTIVATION_GELU) {
        task->activation = SMM_ACTIVATION_GELU_TANH;  // Its only form.
    }
    return true;
}

static cudaDataType data_type(smm_type type) {
    static const cudaDataType types[] = {[SMM_TYPE_F32] = CUDA_R_32F,
                                         [SMM_TYPE_F16] = CUDA_R_16F,
                                         [SMM_TYPE_BF16] = CUDA_R_16BF,
                                         [SMM_TYPE_E4M3] = CUDA_R_8F_E4M3,
                                         [SMM_TYPE_E5M2] = CUDA_R_8F_E5M2};
    return types[type];
}

/// Describes `batch` matrices of `lines` contiguous lines, each `length` long.
static bool create_layout(cublasLtMatrixLayout_t *layout, smm_type type, int64_t length, int64_t lines, int64_t batch,
                          int64_t batch_stride) {
    return CUBLAS(cublasLtMatrixLayoutCreate, layout, data_type(type), (uint64_t)length, (uint64_t)lines, length) &&
           (batch == 1 ||
            (SET(MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t, (int32_t)batch) &&
             SET(MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, batch_stride)));
}

static bool create_layouts(const problem *task, cublas_state *state) {
    int64_t batch = task->groups / state->calls;
    int64_t k = task->a.expanded ? task->k : task->a.format.row_stride;
    bool b_is_k_major = task->b.format.k_stride == 1;
    return create_layout(&state->a, multiplied_type(&task->a), k, task->used_rows, batch, task->m * k) &&
           create_layout(&state->b, multiplied_type(&task->b), b_is_k_major ? k : task->n, b_is_k_major ? task->n : k,
                         batch, task->n * k) &&
           create_layout(&state->d, task->out_type, task->n, task->used_rows, batch, task->m * task->n) &&
           SET(MatmulDesc, state->desc, CUBLASLT_MATMUL_DESC_TRANSA, int32_t, b_is_k_major ? CUBLAS_OP_T : CUBLAS_OP_N);
}

static bool set_modes(const problem *task, cublasLtMatmulDesc_t desc) {
    if (has_block_scales(task)) {
        return SET(MatmulDesc, desc, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, int32_t,
                   CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F) &&
               SET(MatmulDesc, desc, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, int32_t,
                   CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    }
    if (task->has_bias) {
        return SET(MatmulDesc, desc, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t, CUBLASLT_EPILOGUE_BIAS) &&
               SET(MatmulDesc, desc, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, int32_t, CUDA_R_16BF);
    }
    return !task->activation || SET(MatmulDesc, desc, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t, CUBLASLT_EPILOGUE_GELU);
}

static bool create_preference(cublas_state *state) {
    static const cublasLtMatmulPreferenceAttributes_t alignments[] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    bool good =
        CUBLAS(cublasLtMatmulPreferenceCreate, &state->preference) &&
        SET(MatmulPreference, state->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t, WORKSPACE_BYTES) &&
        // Partial sums kept in the output's type would miss the error bound.
        SET(MatmulPreference, state->preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
            CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    // A later group is only as aligned as its rows, for which FP8 demands 16 bytes.
    for (size_t i = 0; good && state->calls > 1 && i < COUNT_OF(alignments); i++) {
        good = SET(MatmulPreference, state->preference, alignments[i], uint32_t, 16);
    }
    return good;
}

static bool cublas_plan(contestant *self, const options *given) {
    (void)given;
    if (!is_gpu(self->where)) {
        return FAIL("it needs a GPU");
    }
    cublas_state *state = self->state = calloc(1, sizeof *state);
    if (!state) {
        return FAIL("out of host memory");
    }
    state->calls = 1;
    self->workspace_bytes = WORKSPACE_BYTES;
    return load() && (handle || CUBLAS(cublasLtCreate, &handle)) && adapt(self, state) &&
           CUBLAS(cublasLtMatmulDescCreate, &state->desc, CUBLAS_COMPUTE_32F, CUDA_R_32F) &&
           create_layouts(&self->task, state) && set_modes(&self->task, state->desc) && create_preference(state);
}

static bool set_pointers(const contestant *self, const char *inputs, int64_t group) {
    const cublas_state *state = self->state;
    const problem *task = &self->task;
    if (task->has_bias) {
        return SET(MatmulDesc, state->desc, CUBLASLT_MATMUL_DESC_BIAS_POINTER, const void *,
                   inputs + self->layout.bias);
    }
    if (!takes_scales(task)) {
        return true;
    }
    const float *a = (const float *)(inputs + self->layout.a.scales) + group * task->a.format.scales.group_stride;
    const float *b = (const float *)(inputs + self->layout.b.scales) + group * task->b.format.scales.group_stride;
    return SET(MatmulDesc, state->desc, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, const void *, b) &&
           SET(MatmulDesc, state->desc, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, const void *, a);
}

/// The heuristic looks at the descriptor's pointers, so it waits for the first call.
static bool choose_algorithm(cublas_state *state) {
    return CUBLAS(cublasLtMatmulAlgoGetHeuristic, handle, state->desc, state->b, state->a, state->d, state->d,
                  state->preference, 1, &state->choice, &state->choices) &&
           (state->choices > 0 || FAIL("cuBLASLt has no algorithm for this problem"));
}

static bool cublas_run(contestant *self, const char *inputs) {
    cublas_state *state = self->state;
    const input_layout *layout = &self->layout;
    const float beta = 0;
    bool good = true;
    for (int64_t group = 0; good && group < state->calls; group++) {
        const char *a = inputs + layout->a.data + (size_t)group * layout->a.group_bytes;
        const char *b = inputs + layout->b.data + (size_t)group * layout->b.group_bytes;
        char *d = self->output + type_bytes(self->task.out_type, group * self->task.m * self->task.n);
        good =
            set_pointers(self, inputs, group) && (state->choices > 0 || choose_algorithm(state)) &&
            CUBLAS(cublasLtMatmul, handle, state->desc, &self->values->alpha, b, state->b, a, state->a, &beta, d,
                   state->d, d, state->d, &state->choice.algo, self->workspace, WORKSPACE_BYTES, self->where->stream);
    }
    return good;
}

static void cublas_destroy(contestant *self) {
    cublas_state *state = self->state;
    if (!state) {
        return;
    }
    cublasLtMatrixLayout_t layouts[] = {state->a, state->b, state->d};
    for (size_t i = 0; i < COUNT_OF(layouts) && layouts[i]; i++) {
        cublas.cublasLtMatrixLayoutDestroy(layouts[i]);
    }
    if (state->preference) {
        cublas.cublasLtMatmulPreferenceDestroy(state->preference);
    }
    if (state->desc) {
        cublas.cublasLtMatmulDescDestroy(state->desc);
    }
    free(state);
}

const backend cublas_backend = {cublas_probe, cublas_plan, cublas_run, cublas_destroy, .is_peer = true};
