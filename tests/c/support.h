// cmocka, and assertions on a status and its error text.
#ifndef SMM_TESTS_SUPPORT_H
#define SMM_TESTS_SUPPORT_H

// cmocka.h needs these first.
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
//
#include <cmocka.h>
#include <scalemm.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define TEST(name) static void name(void **state __attribute__((unused)))

#define assert_status(call, expected, words) check_status((call), (expected), (words), __FILE__, __LINE__)
#define assert_ok(call) assert_status(call, SMM_OK, "")
#define assert_invalid(call, words) assert_status(call, SMM_ERROR_INVALID, words)

static inline void check_status(smm_status status, smm_status expected, const char *words, const char *file, int line) {
    if (status != expected || !strstr(smm_last_error(), words)) {
        print_error("expected status %d and \"%s\", got %d and \"%s\"\n", expected, words, status, smm_last_error());
        _fail(file, line);
    }
}

/// Plans for the CPU and runs once.
static inline smm_status multiply(const smm_gemm_desc *desc, const smm_gemm_args *args) {
    smm_plan *plan = NULL;
    smm_status status = smm_plan_create(desc, NULL, &plan);
    if (status == SMM_OK) {
        status = smm_gemm(plan, args, NULL);
    }
    smm_plan_destroy(plan);
    return status;
}

/// Unscaled, packed e4m3 operands and an f32 result.
static inline smm_gemm_desc plain_product(int64_t m, int64_t n, int64_t k) {
    return (smm_gemm_desc){.size = sizeof(smm_gemm_desc),
                           .m = m,
                           .n = n,
                           .k = k,
                           .a.type = SMM_TYPE_E4M3,
                           .b.type = SMM_TYPE_E4M3,
                           .d.type = SMM_TYPE_F32};
}

#endif
