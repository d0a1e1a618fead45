// cuDNN as a peer for bmm_fp8: a graph of one product and two multiplications by a scale, through the backend API.
#include <cudnn_graph.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend.h"
#include "loader.h"
#include "messages.h"

// The attributes that take a handle are deprecated, but early releases of cuDNN 9 need them.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

// clang-format off
#define CUDNN_FUNCTIONS(X) \
    X(cudnnCreate) X(cudnnSetStream) X(cudnnGetVersion) X(cudnnGetErrorString) X(cudnnBackendCreateDescriptor) \
    X(cudnnBackendDestroyDescriptor) X(cudnnBackendSetAttribute) X(cudnnBackendGetAttribute) \
    X(cudnnBackendFinalize) X(cudnnBackendExecute)
// clang-format on

#define MAX_CONFIGS 16

typedef cudnnBackendDescriptor_t descriptor;

static struct { CUDNN_FUNCTIONS(FUNCTION_POINTER) } cudnn;
static cudnnHandle_t handle;

/// Those before PRODUCT have buffers.
enum tensor_id { TENSOR_A, TENSOR_B, TENSOR_A_SCALE, TENSOR_B_SCALE, TENSOR_D, PRODUCT, HALF_SCALED, TENSOR_COUNT };

/// Owns every descriptor made for a problem: the graph's, and for two heuristics a plan for each configuration.
typedef struct cudnn_state {
    descriptor owned[32 + 4 * MAX_CONFIGS];
    int count;
    descriptor plan;
} cudnn_state;

typedef struct attribute {
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
    int64_t count;
    const void *values;
} attribute;

#define CHILD(name, child) \
    { name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &(child) }

static bool cudnn_ok(const char *call, cudnnStatus_t status) {
    return status == CUDNN_STATUS_SUCCESS || FAIL("%s says: %s", call, cudnn.cudnnGetErrorString(status));
}

#define CUDNN(function, ...) cudnn_ok(#function, cudnn.function(__VA_ARGS__))

static bool load(void) {
    static const char *const files[] = {"libcudnn.so.9", NULL};
    static const char *const names[] = {CUDNN_FUNCTIONS(FUNCTION_NAME) NULL};
    return handle || load_functions(files, names, &cudnn);
}

static bool cudnn_probe(char *text, size_t capacity) {
    if (!load()) {
        return false;
    }
    size_t version = cudnn.cudnnGetVersion();
    snprintf(text, capacity, "cuDNN %zu.%zu.%zu", version / 10000, version / 100 % 100, version % 100);
    return true;
}

static bool create(cudnn_state *state, cudnnBackendDescriptorType_t type, descriptor *made) {
    if (!CUDNN(cudnnBackendCreateDescriptor, type, made)) {
        return false;
    }
    state->owned[state->count++] = *made;
    return true;
}

static bool finalize(descriptor target, const attribute *attributes, size_t count) {
    for (const attribute *each = attributes; each < attributes + count; each++) {
        if (!CUDNN(cudnnBackendSetAttribute, target, each->name, each->type, each->count, each->values)) {
            return false;
        }
    }
    return CUDNN(cudnnBackendFinalize, target);
}

/// Creates a descriptor and finalises it with an array of attributes.
#define BUILD(state, type, attributes, made) \
    (create(state, type, made) && finalize(*(made), attributes, COUNT_OF(attributes)))

static bool build_tensor(cudnn_state *state, const problem *task, enum tensor_id id, descriptor *made) {
    static const cudnnDataType_t types[] = {[SMM_TYPE_F32] = CUDNN_DATA_FLOAT,
                                            [SMM_TYPE_F16] = CUDNN_DATA_HALF,
                                            [SMM_TYPE_BF16] = CUDNN_DATA_BFLOAT16,
                                            [SMM_TYPE_E4M3] = CUDNN_DATA_FP8_E4M3,
                                            [SMM_TYPE_E5M2] = CUDNN_DATA_FP8_E5M2};
    typedef struct {
        smm_type type;
        int64_t shape[3], strides[3];
    } tensor;
    int64_t m = task->m;
    int64_t n = task->n;
    int64_t k = task->k;
    const tensor scale = {SMM_TYPE_F32, {1, 1, 1}, {1, 1, 1}};
    const tensor sums = {SMM_TYPE_F32, {task->groups, m, n}, {m * n, n, 1}};
    const tensor tensors[] = {[TENSOR_A] = {task->a.format.type, {task->groups, m, k}, {m * k, k, 1}},
                              [TENSOR_B] = {task->b.format.type, {task->groups, k, n}, {n * k, 1, k}},
                              [TENSOR_A_SCALE] = scale,
                              [TENSOR_B_SCALE] = scale,
                              [TENSOR_D] = {task->out_type, {task->groups, m, n}, {m * n, n, 1}},
                              [PRODUCT] = sums,
                              [HALF_SCALED] = sums};
    const attribute attributes[] = {{CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &types[tensors[id].type]},
                                    {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 3, tensors[id].shape},
                                    {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, 3, tensors[id].strides},
                                    {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, &(int64_t){id + 1}},
                                    {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, &(int64_t){16}},
                                    {CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, 1, &(bool){id >= PRODUCT}}};
    return BUILD(state, CUDNN_BACKEND_TENSOR_DESCRIPTOR, attributes, made);
}

static const cudnnDataType_t compute_type = CUDNN_DATA_FLOAT;

static bool build_product(cudnn_state *state, const descriptor *tensors, descriptor *made) {
    descriptor matmul = NULL;
    const attribute settings[] = {{CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &compute_type}};
    const attribute operation[] = {CHILD(CUDNN_ATTR_OPERATION_MATMUL_ADESC, tensors[TENSOR_A]),
                                   CHILD(CUDNN_ATTR_OPERATION_MATMUL_BDESC, tensors[TENSOR_B]),
                                   CHILD(CUDNN_ATTR_OPERATION_MATMUL_CDESC, tensors[PRODUCT]),
                                   CHILD(CUDNN_ATTR_OPERATION_MATMUL_DESC, matmul)};
    return BUILD(state, CUDNN_BACKEND_MATMUL_DESCRIPTOR, settings, &matmul) &&
           BUILD(state, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, operation, made);
}

static bool build_scaling(cudnn_state *state, descriptor from, descriptor scale, descriptor to, descriptor *made) {
    descriptor multiply = NULL;
    const attribute settings[] = {
        {CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 1, &(cudnnPointwiseMode_t){CUDNN_POINTWISE_MUL}},
        {CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, 1, &compute_type}};
    const attribute operation[] = {CHILD(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, multiply),
                                   CHILD(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, from),
                                   CHILD(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, scale),
                                   CHILD(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, to)};
    return BUILD(state, CUDNN_BACKEND_POINTWISE_DESCRIPTOR, settings, &multiply) &&
           BUILD(state, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, operation, made);
}

static bool build_graph(cudnn_state *state, const problem *task, descriptor *made) {
    descriptor tensors[TENSOR_COUNT];
    for (int id = 0; id < TENSOR_COUNT; id++) {
        if (!build_tensor(state, task, id, &tensors[id])) {
            return false;
        }
    }
    descriptor operations[3];
    const attribute graph[] = {{CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 3, operations},
                               {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &handle}};
    return build_product(state, tensors, &operations[0]) &&
           build_scaling(state, tensors[PRODUCT], tensors[TENSOR_A_SCALE], tensors[HALF_SCALED], &operations[1]) &&
           build_scaling(state, tensors[HALF_SCALED], tensors[TENSOR_B_SCALE], tensors[TENSOR_D], &operations[2]) &&
           BUILD(state, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, graph, made);
}

/// Builds the first of a heuristic's engine configurations that accepts the graph.
static bool build_plan(cudnn_state *state, descriptor graph, cudnnBackendHeurMode_t mode) {
    descriptor heuristic = NULL;
    descriptor configs[MAX_CONFIGS];
    int64_t found = 0;
    const attribute query[] = {CHILD(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph),
                               {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode}};
    bool good = BUILD(state, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, query, &heuristic);
    for (int i = 0; good && i < MAX_CONFIGS; i++) {
        good = create(state, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &configs[i]);
    }
    if (!good || !CUDNN(cudnnBackendGetAttribute, heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                        CUDNN_TYPE_BACKEND_DESCRIPTOR, MAX_CONFIGS, &found, configs)) {
        return false;
    }
    set_failure("no engine is offered");
    for (int64_t i = 0; i < found && i < MAX_CONFIGS; i++) {
        const attribute plan[] = {CHILD(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configs[i]),
                                  {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &handle}};
        if (BUILD(state, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, plan, &state->plan)) {
            return true;
        }
    }
    return FAIL("cuDNN cannot do this problem: %s", failure());
}

static bool cudnn_plan(contestant *self, const options *given) {
    if (given->routine != ROUTINE_BMM_FP8) {
        return FAIL("this command uses cuDNN for bmm_fp8 only");
    }
    if (!is_gpu(self->where)) {
        return FAIL("it needs a GPU");
    }
    cudnn_state *state = self->state = calloc(1, sizeof *state);
    if (!state) {
        return FAIL("out of host memory");
    }
    descriptor graph = NULL;
    int64_t bytes = 0;
    bool good = load() && (handle || CUDNN(cudnnCreate, &handle)) &&
                CUDNN(cudnnSetStream, handle, self->where->stream) && build_graph(state, &self->task, &graph) &&
                (build_plan(state, graph, CUDNN_HEUR_MODE_A) || build_plan(state, graph, CUDNN_HEUR_MODE_FALLBACK)) &&
                CUDNN(cudnnBackendGetAttribute, state->plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64,
                      1, &(int64_t){0}, &bytes);
    self->workspace_bytes = (size_t)bytes;
    return good;
}

static bool cudnn_run(contestant *self, const char *inputs) {
    const cudnn_state *state = self->state;
    const int64_t ids[] = {TENSOR_A + 1, TENSOR_B + 1, TENSOR_A_SCALE + 1, TENSOR_B_SCALE + 1, TENSOR_D + 1};
    const void *buffers[] = {inputs + self->layout.a.data, inputs + self->layout.b.data, inputs + self->layout.a.scales,
                             inputs + self->layout.b.scales, self->output};
    const attribute attributes[] = {
        {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, COUNT_OF(buffers), buffers},
        {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, COUNT_OF(ids), ids},
        {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &self->workspace}};
    descriptor pack = NULL;
    if (!CUDNN(cudnnBackendCreateDescriptor, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack)) {
        return false;
    }
    bool good =
        finalize(pack, attributes, COUNT_OF(attributes)) && CUDNN(cudnnBackendExecute, handle, state->plan, pack);
    cudnn.cudnnBackendDestroyDescriptor(pack);
    return good;
}

static void cudnn_destroy(contestant *self) {
    cudnn_state *state = self->state;
    while (state && state->count) {
        cudnn.cudnnBackendDestroyDescriptor(state->owned[--state->count]);
    }
    free(state);
}

const backend cudnn_backend = {cudnn_probe, cudnn_plan, cudnn_run, cudnn_destroy, .is_peer = true};
