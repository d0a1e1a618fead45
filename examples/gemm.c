// Quantises two matrices to FP8 with block scales and multiplies them on the CPU.
//
//     cc gemm.c $(pkg-config --cflags --libs scalemm)
//
// For a GPU, pass the result of smm_device_query() as the device, with device pointers and a stream.
#include <scalemm.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 4, N = 256, K = 512, BLOCK = 128 };

static float a[M][K], b[N][K], d[M][N];
static _Alignas(16) uint8_t a_fp8[M][K], b_fp8[N][K];
static float a_scales[M][K / BLOCK], b_scales[N / BLOCK][K / BLOCK];

static void check(smm_status status) {
    if (status != SMM_OK) {
        (void)fprintf(stderr, "scalemm: %s\n", smm_last_error());
        exit(EXIT_FAILURE);
    }
}

static void quantize(smm_operand format, int rows, const void *real, void *data, void *scales) {
    const smm_quantize_desc desc = {.size = sizeof desc,
                                    .rows = rows,
                                    .k = K,
                                    .real.type = SMM_TYPE_F32,
                                    .quantized = format,
                                    .rule = SMM_SCALE_AMAX};
    const smm_quantize_args args = {.size = sizeof args, .real = real, .data = data, .scales = scales};
    check(smm_quantize(&desc, NULL, &args, NULL));
}

int main(void) {
    for (int row = 0; row < N; row++) {
        for (int k = 0; k < K; k++) {
            a[row % M][k] = (float)(k % 11) / 10;
            b[row][k] = (float)((row + k) % 13) / 10;
        }
    }

    const smm_gemm_desc desc = {
        .size = sizeof desc,
        .m = M,
        .n = N,
        .k = K,
        .a = {.type = SMM_TYPE_E4M3, .scales = {.type = SMM_TYPE_F32, .block_rows = 1, .block_k = BLOCK}},
        .b = {.type = SMM_TYPE_E4M3, .scales = {.type = SMM_TYPE_F32, .block_rows = BLOCK, .block_k = BLOCK}},
        .d.type = SMM_TYPE_F32,
    };
    quantize(desc.a, M, a, a_fp8, a_scales);
    quantize(desc.b, N, b, b_fp8, b_scales);

    smm_plan *plan = NULL;
    check(smm_plan_create(&desc, NULL, &plan));
    const smm_gemm_args args = {.size = sizeof args,
                                .a = {.data = a_fp8, .scales = a_scales},
                                .b = {.data = b_fp8, .scales = b_scales},
                                .d = d};
    check(smm_gemm(plan, &args, NULL));
    char steps[256];
    smm_plan_describe(plan, steps, sizeof steps);
    smm_plan_destroy(plan);

    float exact = 0;
    for (int k = 0; k < K; k++) {
        exact += a[0][k] * b[0][k];
    }
    printf("%sd[0][0] is %.2f; without quantising it would be %.2f\n", steps, d[0][0], exact);
    return d[0][0] > 0.95 * exact && d[0][0] < 1.05 * exact ? EXIT_SUCCESS : EXIT_FAILURE;
}
