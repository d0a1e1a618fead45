// The tuned CPU kernels against the reference, and their promises about threads.
#include <math.h>
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include "random_product.h"

enum { RANDOM_PRODUCTS = 900, MANY_THREADS = 7 };

// The tuned kernels that this processor can run, ending with NULL.
static const char *kernels[8];

// The tests that follow use what this finds.
TEST(a_tuned_kernel_runs_here) {
    omp_set_num_threads(MANY_THREADS);
    smm_gemm_desc desc = plain_product(0, 0, 0);
    const smm_gemm_args args = {.size = sizeof args};
    smm_kernel_info info = {.size = sizeof info};
    size_t count = 0;
    for (int32_t i = 0; i < smm_kernel_count() && smm_kernel_query(i, &info) == SMM_OK; i++) {
        desc.kernel = info.name;
        if (strncmp(info.name, "cpu_", 4) == 0 && multiply(&desc, &args) == SMM_OK) {
            printf("Testing %s\n", info.name);
            kernels[count++] = info.name;
        }
    }
    assert_true(count > 0);
}

// Returns a new D, which the caller frees.
static void *result_of(product problem, const char *kernel, int32_t threads) {
    problem.desc.kernel = kernel;
    problem.desc.sm_limit = threads;
    problem.args.d = malloc(problem.d_bytes);
    memset(problem.args.d, 0x5A, problem.d_bytes);
    assert_ok(multiply(&problem.desc, &problem.args));
    return problem.args.d;
}

TEST(exact_sums_match_the_reference) {
    for (int seed = 0; seed < RANDOM_PRODUCTS; seed++) {
        product problem = random_product(seed);
        void *expected = result_of(problem, "reference", 1);
        for (const char **kernel = kernels; *kernel; kernel++) {
            void *actual = result_of(problem, *kernel, 1 + seed % 3);
            require(memcmp(actual, expected, problem.d_bytes) == 0, "%s differs from the reference with seed %d",
                    *kernel, seed);
            free(actual);
        }
        free(expected);
        free_product(&problem);
    }
}

static void check_every_code(const char *kernel, smm_type type, int64_t m) {
    enum { K = 160 };
    const int64_t codes = INT64_C(1) << smm_min(smm_type_bits(type), 8);
    product problem = {.desc = plain_product(m, codes, K)};
    problem.desc.b.type = type;
    fill_product(&problem);
    memset((void *)problem.args.a.data, (int)smm_encode_e4m3(1), m * K);
    memset((void *)problem.args.b.data, type == SMM_TYPE_I4 ? 0x88 : 0, smm_type_bytes(type, codes * K));
    for (int64_t code = 0; code < codes; code++) {
        smm_store_code(type, (void *)problem.args.b.data, code * K + code * 11 % K, code);
    }
    float *d = result_of(problem, kernel, 1);
    for (int64_t code = 0; code < codes; code++) {
        const float value = smm_decode(type, code);
        assert_true(isnan(value) ? isnan(d[code]) : d[code] == value);
    }
    free(d);
    free_product(&problem);
}

TEST(every_code_is_decoded_by_both_paths) {
    for (const char **kernel = kernels; *kernel; kernel++) {
        for (unsigned left = SMM_TYPES_NARROW; left; left &= left - 1) {
            const smm_type type = (smm_type)__builtin_ctz(left);
            check_every_code(*kernel, type, 1);
            check_every_code(*kernel, type, 9);
        }
    }
}

// A is one row filled with `code`, and row j of B is filled with the e2m1 code j, which makes every sum its largest.
static void check_one_row_by_e2m1(const char *kernel, smm_type type, uint32_t code) {
    enum { N = 16, K = 160 };
    product problem = {.desc = plain_product(1, N, K)};
    problem.desc.a.type = type;
    problem.desc.b.type = SMM_TYPE_E2M1;
    fill_product(&problem);
    for (int64_t k = 0; k < K; k++) {
        smm_store_code(type, (void *)problem.args.a.data, k, code);
        for (int64_t row = 0; row < N; row++) {
            smm_store_code(SMM_TYPE_E2M1, (void *)problem.args.b.data, row * K + k, row);
        }
    }
    float *d = result_of(problem, kernel, 1);
    for (uint32_t row = 0; row < N; row++) {
        const float value = K * smm_decode(type, code) * smm_decode_e2m1(row);
        assert_true(isnan(value) ? isnan(d[row]) : d[row] == value);
    }
    free(d);
    free_product(&problem);
}

TEST(one_row_multiplies_every_pair_of_codes_exactly) {
    for (const char **kernel = kernels; *kernel; kernel++) {
        for (uint32_t code = 0; code < 256; code++) {
            check_one_row_by_e2m1(*kernel, SMM_TYPE_E4M3, code);
            check_one_row_by_e2m1(*kernel, SMM_TYPE_E2M1, code % 16);
        }
    }
}

static void check_every_e8m0_scale(const char *kernel, int64_t block_k) {
    enum { N = 256, K = 128 };
    product problem = {.desc = plain_product(1, N, K)};
    problem.desc.b.scales = (smm_scales){.type = SMM_TYPE_E8M0, .block_rows = 1, .block_k = block_k};
    fill_product(&problem);
    memset((void *)problem.args.a.data, 0, K);
    smm_store_code(SMM_TYPE_E4M3, (void *)problem.args.a.data, 0, smm_encode_e4m3(1));
    memset((void *)problem.args.b.data, (int)smm_encode_e4m3(1), (size_t)N * K);
    for (int code = 0; code < N; code++) {
        memset((uint8_t *)problem.args.b.scales + code * (K / block_k), code, K / block_k);
    }
    float *d = result_of(problem, kernel, 1);
    for (uint32_t code = 0; code < N; code++) {
        assert_true(code == 0xFF ? isnan(d[code]) : d[code] == smm_decode_e8m0(code));
    }
    free(d);
    free_product(&problem);
}

TEST(every_e8m0_scale_is_decoded) {
    for (const char **kernel = kernels; *kernel; kernel++) {
        check_every_e8m0_scale(*kernel, 32);
        check_every_e8m0_scale(*kernel, 64);
    }
}

// Its scales make the sums inexact, so that their order shows in the bits.
static product inexact_product(int64_t m) {
    enum { N = 300, K = 1000, K_BLOCKS = 8 };
    product problem = {.desc = plain_product(m, N, K)};
    problem.desc.b.scales = (smm_scales){.type = SMM_TYPE_F32, .block_rows = 1, .block_k = 128};
    fill_product(&problem);
    for (int i = 0; i < N * K_BLOCKS; i++) {
        ((float *)problem.args.b.scales)[i] = 1 / (float)(3 + below(1000));
    }
    return problem;
}

TEST(bits_do_not_depend_on_the_threads) {
    const int64_t heights[] = {1, 3, 8, 9, 530};
    for (size_t i = 0; i < LENGTH(heights); i++) {
        product problem = inexact_product(heights[i]);
        for (const char **kernel = kernels; *kernel; kernel++) {
            void *expected = result_of(problem, *kernel, 1);
            for (int32_t threads = 2; threads <= MANY_THREADS; threads += MANY_THREADS - 2) {
                void *actual = result_of(problem, *kernel, threads);
                assert_memory_equal(actual, expected, problem.d_bytes);
                free(actual);
            }
            free(expected);
        }
        free_product(&problem);
    }
}

TEST(batch_invariance_gives_a_row_the_same_bits_alone) {
    product problem = inexact_product(33);
    problem.desc.batch_invariant = true;
    product first_row = problem;
    first_row.desc.m = 1;
    first_row.d_bytes /= 33;
    for (const char **kernel = kernels; *kernel; kernel++) {
        void *together = result_of(problem, *kernel, 0);
        void *alone = result_of(first_row, *kernel, 0);
        assert_memory_equal(alone, together, first_row.d_bytes);
        free(together);
        free(alone);
    }
    free_product(&problem);
}

TEST(a_child_forked_after_a_parallel_call_still_computes) {
    product problem = inexact_product(64);
    void *expected = result_of(problem, NULL, 0);
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        _exit(memcmp(result_of(problem, NULL, 0), expected, problem.d_bytes) != 0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    free(expected);
    free_product(&problem);
}
