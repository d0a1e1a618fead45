// A test program is one file of TEST()s, which run in order. The first failed assertion ends it.
#ifndef SMM_TESTS_SUPPORT_H
#define SMM_TESTS_SUPPORT_H

#include <scalemm.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

typedef struct test {
    const char *name;
    void (*run)(void);
} test;

// Indexed by the line on which each starts.
static test tests[1000];

#define TEST(name)                                                        \
    static void name(void);                                               \
    __attribute__((constructor)) static void list_##name(void) {          \
        _Static_assert(__LINE__ < LENGTH(tests), "the file is too long"); \
        tests[__LINE__] = (test){#name, name};                            \
    }                                                                     \
    static void name(void)

int main(void) {
    for (size_t i = 0; i < LENGTH(tests); i++) {
        if (tests[i].run) {
            (void)fprintf(stderr, "%s\n", tests[i].name);
            tests[i].run();
        }
    }
    return 0;
}

__attribute__((noreturn, format(printf, 3, 4))) static void fail_at(const char *file, int line, const char *format,
                                                                    ...) {
    va_list values;
    va_start(values, format);
    (void)fprintf(stderr, "%s:%d: failed: ", file, line);
    (void)vfprintf(stderr, format, values);
    (void)fputc('\n', stderr);
    va_end(values);
    _Exit(1);
}

#define require(condition, ...) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, __VA_ARGS__))
#define assert_true(condition) require(condition, "%s", #condition)
#define assert_false(condition) assert_true(!(condition))
#define assert_memory_equal(got, expected, bytes) assert_true(same_bytes(got, expected, bytes))
#define assert_string_equal(got, expected) assert_true(strcmp(got, expected) == 0)
#define assert_int_equal(got, expected) check_equal((long long)(got), (long long)(expected), __FILE__, __LINE__)
#define assert_status(call, expected, words) check_status((call), (expected), (words), __FILE__, __LINE__)
#define assert_ok(call) assert_status(call, SMM_OK, "")
#define assert_invalid(call, words) assert_status(call, SMM_ERROR_INVALID, words)

static inline bool same_bytes(const void *first, const void *second, size_t bytes) {
    return memcmp(first, second, bytes) == 0;
}

static inline void check_equal(long long got, long long expected, const char *file, int line) {
    if (got != expected) {
        fail_at(file, line, "expected %lld, got %lld", expected, got);
    }
}

static inline void check_status(smm_status status, smm_status expected, const char *words, const char *file, int line) {
    if (status != expected || !strstr(smm_last_error(), words)) {
        fail_at(file, line, "expected status %d and \"%s\", got %d and \"%s\"", expected, words, status,
                smm_last_error());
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
