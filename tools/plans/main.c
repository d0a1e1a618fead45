// Prints what the library plans for seeded descriptors on cards that need not be present. No kernel has to be compiled.
//
//     scalemm-plans plans [COUNT]      each plan, free and forced; compare two builds with diff and LD_LIBRARY_PATH
//     scalemm-plans accepted [COUNT]   for each GPU kernel, a bit for each descriptor that it takes when forced
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "descriptors.h"

#define CARD(title, sm, count, shared_kib, l2_mib, gb_per_s)                                                      \
    {                                                                                                             \
        .size = sizeof(smm_device), .kind = SMM_DEVICE_CUDA, .capability = (sm), .processors = (count),           \
        .shared_memory_bytes = (shared_kib) << 10, .l2_bytes = (l2_mib) << 20, .memory_bytes = INT64_C(48) << 30, \
        .memory_bytes_per_s = INT64_C(1000000000) * (gb_per_s), .name = #title                                    \
    }

// The first runs every kernel.
static const smm_device cards[] = {CARD(H200, 90, 132, 227, 50, 4800), CARD(A100, 80, 108, 163, 40, 2000),
                                   CARD(L40S, 89, 142, 99, 96, 860), CARD(B200, 100, 148, 227, 126, 8000),
                                   CARD(RTX5090, 120, 170, 99, 96, 1800)};

static const char *const prefixes[] = {
    "",         "hopper",          "hopper_fp8_from", "hopper_fp8_swapped", "hopper_16bit_64x64",
    "portable", "portable_stream", "portable_strips", "portable_w",         "portable_general"};
static const char *const settings[] = {"",         "",          "",           ":split=1",   ":split=2",
                                       ":split=5", ":per_sm=2", ":balance=2", ":balance=3", ":multicast=2"};

enum { TEXT_BYTES = 512 };

// One line. Of a refusal it has the status alone, since messages may be reworded.
static void print_plan(long seed, smm_gemm_desc desc, const smm_device *card, const char *kernel) {
    smm_plan *plan = NULL;
    desc.kernel = kernel;
    const smm_status status = smm_plan_create(&desc, card, &plan);
    printf("%ld %s \"%s\": ", seed, card->name, kernel ? kernel : "");
    if (status != SMM_OK) {
        printf("status %d\n", (int)status);
        return;
    }
    char text[TEXT_BYTES];
    smm_plan_info info = {.size = sizeof info};
    (void)smm_plan_query(plan, &info);
    (void)smm_plan_describe(plan, text, sizeof text);
    for (char *end = strchr(text, '\n'); end != NULL; end = strchr(end, '\n')) {
        *end = ';';
    }
    printf("%s %d launches\n", text, info.launches);
    smm_plan_destroy(plan);
}

static void print_plans(long count) {
    for (long seed = 0; seed < count; seed++) {
        uint64_t state = (uint64_t)seed;
        const smm_gemm_desc desc = draw_descriptor(&state);
        for (size_t i = 0; i < sizeof cards / sizeof cards[0]; i++) {
            char forced[TEXT_BYTES];
            const char *prefix = prefixes[draw_below(&state, sizeof prefixes / sizeof prefixes[0])];
            const char *setting = settings[draw_below(&state, sizeof settings / sizeof settings[0])];
            (void)snprintf(forced, sizeof forced, "%s%s", prefix, setting);
            print_plan(seed, desc, &cards[i], NULL);
            print_plan(seed, desc, &cards[i], forced);
        }
    }
}

static bool accepts(const char *kernel, long seed) {
    uint64_t state = (uint64_t)seed;
    smm_gemm_desc desc = draw_descriptor(&state);
    smm_plan *plan = NULL;
    desc.kernel = kernel;
    const smm_status status = smm_plan_create(&desc, &cards[0], &plan);
    smm_plan_destroy(plan);
    return status == SMM_OK;
}

// In hexadecimal, with the first seed in the highest bit.
static void print_accepted(long count) {
    for (int32_t index = 0; index < smm_kernel_count(); index++) {
        smm_kernel_info kernel = {.size = sizeof kernel};
        if (smm_kernel_query(index, &kernel) != SMM_OK || kernel.device_kind != SMM_DEVICE_CUDA) {
            continue;
        }
        printf("%-40s ", kernel.name);
        for (long first = 0; first < count; first += 4) {
            unsigned digit = 0;
            for (long seed = first; seed < first + 4; seed++) {
                digit = 2 * digit + accepts(kernel.name, seed);
            }
            printf("%x", digit);
        }
        printf("\n");
    }
}

int main(int argc, char **argv) {
    const bool wants_plans = argc > 1 && strcmp(argv[1], "plans") == 0;
    const bool wants_accepted = argc > 1 && strcmp(argv[1], "accepted") == 0;
    long count = wants_plans ? 50000 : 400;
    char *end = "";
    if (argc > 2) {
        count = strtol(argv[2], &end, 10);
    }
    if (!(wants_plans || wants_accepted) || argc > 3 || count < 1 || *end != '\0') {
        (void)fputs("usage: scalemm-plans plans|accepted [COUNT]\n", stderr);
        return 2;
    }
    (wants_plans ? print_plans : print_accepted)(count);
    return fflush(stdout) == 0 ? 0 : 1;
}
