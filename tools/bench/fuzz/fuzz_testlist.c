// A libFuzzer target: reads its input as a test list. Whatever parses must also survive being written as a repro
// command and parsed again.
#include <stdlib.h>
#include <string.h>

#include "../options.h"
#include "../testlist.h"

static void check_round_trip(const options *given) {
    static char first[5 * MAX_LINE_BYTES];
    static char second[sizeof first];
    static words again;
    options reparsed = default_options();
    format_case(given, first, sizeof first);
    if (strlen(first) > MAX_LINE_BYTES) {
        return;
    }
    if (!split_words(first, &again) || !parse_options(again.count, again.word, true, &reparsed)) {
        abort();
    }
    format_case(&reparsed, second, sizeof second);
    if (strcmp(first, second) != 0) {
        abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {  // NOLINT(readability-identifier-naming)
    static testlist list;
    list.line_number = 0;
    list.file = size ? fmemopen((void *)data, size, "rb") : NULL;
    if (!list.file) {
        return 0;
    }
    for (testlist_step step = testlist_next(&list); step != TESTLIST_END && step != TESTLIST_UNREADABLE;
         step = testlist_next(&list)) {
        options given = default_options();
        if (step == TESTLIST_CASE && !foreign_routine(list.words.count, list.words.word) &&
            parse_options(list.words.count, list.words.word, true, &given)) {
            require_case(&given);
            check_round_trip(&given);
        }
    }
    fclose(list.file);
    return 0;
}
