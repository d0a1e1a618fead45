#include "cpu/segments.h"

#include <inttypes.h>

#include "core/error.h"
#include "core/layout.h"

static smm_status check_count(const int32_t *counts, int64_t index, int64_t least, int64_t most, const char *rule) {
    if (counts[index] < least || counts[index] > most) {
        return smm_fail(SMM_ERROR_INVALID, "counts[%" PRId64 "] is %d but must be from %" PRId64 " to %" PRId64 ": %s",
                        index, counts[index], least, most, rule);
    }
    return SMM_OK;
}

static smm_status check_each(const int32_t *counts, int64_t length, int64_t least, int64_t most, const char *rule) {
    for (int64_t i = 0; i < length; i++) {
        SMM_TRY(check_count(counts, i, least, most, rule));
    }
    return SMM_OK;
}

static smm_status check_rising(const int32_t *counts, int64_t length, int64_t rows) {
    for (int64_t i = 0; i < length; i++) {
        SMM_TRY(check_count(counts, i, i ? counts[i - 1] : 0, rows, "row offsets never fall or pass m"));
    }
    return SMM_OK;
}

static smm_status check_k_sizes(const smm_gemm_desc *desc, const int32_t *counts) {
    int64_t left = desc->k;
    for (int64_t group = 0; group < desc->groups; group++) {
        SMM_TRY(check_count(counts, group, 0, left, "the groups' sizes add up to at most k"));
        if (counts[group] % desc->group_alignment) {
            return smm_fail(SMM_ERROR_INVALID,
                            "counts[%" PRId64 "] is %d but must be a multiple of group_alignment (%d)", group,
                            counts[group], desc->group_alignment);
        }
        left -= counts[group];
    }
    return SMM_OK;
}

smm_status smm_check_counts(const smm_gemm_desc *desc, const int32_t *counts) {
    switch (desc->grouping) {
        case SMM_GROUPING_OFFSETS:
            return check_rising(counts, desc->groups + 1, desc->m);
        case SMM_GROUPING_ALIGNED_ENDS:
            return check_rising(counts, desc->groups, desc->m);
        case SMM_GROUPING_MASKED:
            return check_each(counts, desc->groups, 0, desc->m, "a group has at most m rows");
        case SMM_GROUPING_ROW_INDEX:
            return check_each(counts, desc->m, -1, desc->groups - 1, "a row has the index of a group, or -1");
        case SMM_GROUPING_K_SIZES:
        case SMM_GROUPING_K_PACKED:
            return check_k_sizes(desc, counts);
        case SMM_GROUPING_DENSE:
        case SMM_GROUPING_BATCHED:
            break;
    }
    return SMM_OK;
}

static bool next_run_of_rows(const smm_gemm_desc *desc, const int32_t *row_groups, smm_segment *segment) {
    int64_t first = segment->first_row + segment->rows;
    while (first < desc->m && row_groups[first] < 0) {
        first++;
    }
    if (first == desc->m) {
        return false;
    }
    int64_t end = first + 1;
    while (end < desc->m && row_groups[end] == row_groups[first]) {
        end++;
    }
    *segment = (smm_segment){.group = row_groups[first], .first_row = first, .rows = end - first, .k = desc->k};
    return true;
}

bool smm_next_segment(const smm_gemm_desc *desc, const int32_t *counts, smm_segment *segment) {
    if (desc->grouping == SMM_GROUPING_ROW_INDEX) {
        return next_run_of_rows(desc, counts, segment);
    }
    const int64_t group = segment->group + 1;
    if (group >= desc->groups) {
        return false;
    }
    smm_segment next = {.group = group, .rows = desc->m, .k = desc->k};
    switch (desc->grouping) {
        case SMM_GROUPING_OFFSETS:
            next.first_row = counts[group];
            next.rows = counts[group + 1] - next.first_row;
            break;
        case SMM_GROUPING_ALIGNED_ENDS:
            next.first_row = group ? smm_round_up(counts[group - 1], desc->group_alignment) : 0;
            next.rows = smm_max(counts[group] - next.first_row, 0);
            break;
        case SMM_GROUPING_MASKED:
            next.rows = counts[group];
            break;
        case SMM_GROUPING_K_SIZES:
        case SMM_GROUPING_K_PACKED:
            next.first_k = segment->first_k + segment->k;
            next.k = counts[group];
            break;
        case SMM_GROUPING_DENSE:
        case SMM_GROUPING_BATCHED:
        case SMM_GROUPING_ROW_INDEX:
            break;
    }
    *segment = next;
    return true;
}
