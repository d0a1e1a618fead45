// Sends a few tokens through a layer of FP8 experts on the CPU.
//
//     cc moe.c $(pkg-config --cflags --libs scalemm) -lm
//
// For a GPU, pass the result of smm_device_query() as the device, with device pointers and a stream.
#include <math.h>
#include <scalemm.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 3, EXPERTS = 4, TOP_K = 2, HIDDEN = 256, WIDTH = 128, MOST_TOKENS = 64 };

static float gate_up[EXPERTS][2 * WIDTH][HIDDEN], down[EXPERTS][HIDDEN][WIDTH];
static _Alignas(16) uint8_t gate_up_fp8[EXPERTS][2 * WIDTH][HIDDEN], down_fp8[EXPERTS][HIDDEN][WIDTH];
static float gate_up_scales[EXPERTS][2 * WIDTH], down_scales[EXPERTS][HIDDEN];
static _Alignas(16) float x[TOKENS][HIDDEN], y[TOKENS][HIDDEN];

// The router's choices. The last token's second names no expert, so it adds nothing.
static const int32_t ids[TOKENS][TOP_K] = {{0, 2}, {2, 3}, {1, -1}};
static const float weights[TOKENS][TOP_K] = {{0.7F, 0.3F}, {0.5F, 0.5F}, {0.9F, 0.1F}};

static const smm_operand fp8_rows = {.type = SMM_TYPE_E4M3, .scales = {.type = SMM_TYPE_F32, .block_rows = 1}};

static void check(smm_status status) {
    if (status != SMM_OK) {
        (void)fprintf(stderr, "scalemm: %s\n", smm_last_error());
        exit(EXIT_FAILURE);
    }
}

static void quantize_experts(int rows, int k, const void *real, void *data, void *scales) {
    const smm_quantize_desc desc = {.size = sizeof desc,
                                    .rows = (int64_t)EXPERTS * rows,
                                    .k = k,
                                    .real.type = SMM_TYPE_F32,
                                    .quantized = fp8_rows,
                                    .rule = SMM_SCALE_AMAX};
    const smm_quantize_args args = {.size = sizeof args, .real = real, .data = data, .scales = scales};
    check(smm_quantize(&desc, NULL, &args, NULL));
}

static void make_inputs(void) {
    for (int h = 0; h < HIDDEN; h++) {
        for (int row = 0; row < EXPERTS * 2 * WIDTH; row++) {
            const int expert = row / (2 * WIDTH);
            x[row % TOKENS][h] = (float)((row % TOKENS + h) % 11) / 10;
            gate_up[expert][row % (2 * WIDTH)][h] = (float)((row + h) % 13) / 1000;
            down[expert][h][row % WIDTH] = (float)((expert + row % WIDTH + h) % 7) / 100;
        }
    }
    quantize_experts(2 * WIDTH, HIDDEN, gate_up, gate_up_fp8, gate_up_scales);
    quantize_experts(HIDDEN, WIDTH, down, down_fp8, down_scales);
}

// The first result of the last token, without quantising.
static float exact_result(void) {
    const int expert = ids[TOKENS - 1][0];
    float sum = 0;
    for (int i = 0; i < WIDTH; i++) {
        float gate = 0;
        float up = 0;
        for (int h = 0; h < HIDDEN; h++) {
            gate += x[TOKENS - 1][h] * gate_up[expert][i][h];
            up += x[TOKENS - 1][h] * gate_up[expert][WIDTH + i][h];
        }
        sum += gate / (1 + expf(-gate)) * up * down[expert][0][i];
    }
    return weights[TOKENS - 1][0] * sum;
}

int main(void) {
    make_inputs();

    // The layer quantises the tokens and the hidden values itself, with a scale for each row.
    const smm_operand cast = {
        .type = SMM_TYPE_F32, .scales = fp8_rows.scales, .cast_type = SMM_TYPE_E4M3, .cast_rule = SMM_SCALE_AMAX};
    smm_gemm_desc first = {.size = sizeof first,
                           .m = MOST_TOKENS,
                           .n = (int64_t)2 * WIDTH,
                           .k = HIDDEN,
                           .groups = EXPERTS,
                           .a = cast,
                           .b = fp8_rows,
                           .activation = SMM_ACTIVATION_SWIGLU};
    smm_gemm_desc second = {.size = sizeof second,
                            .m = MOST_TOKENS,
                            .n = HIDDEN,
                            .k = WIDTH,
                            .groups = EXPERTS,
                            .a = cast,
                            .b = fp8_rows,
                            .d.type = SMM_TYPE_F32};
    const smm_moe_desc layer = {.size = sizeof layer, .gate_up = &first, .down = &second, .top_k = TOP_K};

    // One workspace serves the plans for all counts of tokens up to the most.
    size_t workspace_bytes = 0;
    check(smm_moe_workspace_bound(&layer, NULL, &workspace_bytes));
    void *workspace = malloc(workspace_bytes);
    smm_plan *plan = NULL;
    first.m = second.m = TOKENS;
    check(smm_moe_plan_create(&layer, NULL, &plan));

    const smm_gemm_args first_args = {.size = sizeof first_args, .a.data = x, .b = {gate_up_fp8, gate_up_scales, NULL}};
    const smm_gemm_args second_args = {.size = sizeof second_args, .b = {down_fp8, down_scales, NULL}, .d = y};
    const smm_moe_args args = {.size = sizeof args,
                               .gate_up = &first_args,
                               .down = &second_args,
                               .ids = ids,
                               .weights = weights,
                               .workspace = workspace,
                               .workspace_bytes = workspace_bytes};
    check(smm_moe(plan, &args, NULL));
    char steps[512];
    smm_plan_describe(plan, steps, sizeof steps);
    smm_plan_destroy(plan);
    free(workspace);

    const float found = y[TOKENS - 1][0];
    const float exact = exact_result();
    printf("%sy[%d][0] is %.3f; without quantising it would be %.3f\n", steps, TOKENS - 1, found, exact);
    return fabsf(found - exact) < 0.08F * exact ? EXIT_SUCCESS : EXIT_FAILURE;
}
