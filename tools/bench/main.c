// scalemm-bench: checks and times matrix products, beside other libraries. Run it with --help, or see docs/bench.md.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "case.h"
#include "info.h"
#include "messages.h"
#include "suites.h"
#include "testlist.h"

#define EXIT_REFUSED 2

static bool run_line(const testlist *list, const options *outer, output_file *results) {
    options given = *outer;
    outcome result;
    if (!parse_options(list->words.count, list->words.word, true, &given)) {
        return false;
    }
    if (given.output_path != outer->output_path) {
        say("INFO", "Line %ld: --output_path has effect only on the command line", list->line_number);
    }
    return run_case(&given, results, &result);
}

/// Returns the number of lines that failed.
static int run_list(FILE *file, const options *outer, output_file *results) {
    static testlist list;
    int cases = 0;
    int failures = 0;
    int skipped = 0;
    list.file = file;
    while (!outer->limit || cases < outer->limit) {
        testlist_step step = testlist_next(&list);
        if (step == TESTLIST_END) {
            break;
        }
        if (step == TESTLIST_UNREADABLE) {
            say("ERROR", "Cannot read --testlist '%s': %s", outer->testlist, failure());
            return failures + 1;
        }
        const char *foreign = step == TESTLIST_CASE ? foreign_routine(list.words.count, list.words.word) : NULL;
        if (foreign) {
            say("INFO", "Skipping line %ld: %s is not a GEMM of this command", list.line_number, foreign);
            skipped++;
            continue;
        }
        cases++;
        if (step == TESTLIST_BAD_LINE || !run_line(&list, outer, results)) {
            // Text pasted from a web page has them, and in a message they look like spaces.
            const char *hint = strstr(list.line, "\u00A0") ? " (a no-break space does not part words)" : "";
            set_failure("%s, line %ld: %s%s", outer->testlist, list.line_number, failure(), hint);
            say_case_failed(list.line);
            failures++;
        }
    }
    if (!cases && !skipped) {
        say("ERROR", "--testlist '%s' holds no cases", outer->testlist);
        return 1;
    }
    say("INFO", "Cases: %d done, %d failed, %d skipped", cases - failures, failures, skipped);
    return failures;
}

static bool open_list(const options *given, FILE **file) {
    struct stat list;
    struct stat output;
    *file = fopen(given->testlist, "rb");
    if (!*file || fstat(fileno(*file), &list) != 0) {
        return FAIL("cannot read --testlist '%s': %s", given->testlist, strerror(errno));
    }
    if (S_ISDIR(list.st_mode)) {
        return FAIL("--testlist '%s' is a folder", given->testlist);
    }
    if (given->output_path && stat(given->output_path, &output) == 0 && S_ISREG(output.st_mode) &&
        output.st_dev == list.st_dev && output.st_ino == list.st_ino) {
        return FAIL("--output_path '%s' is the test list itself", given->output_path);
    }
    return true;
}

static bool accept_command(const options *given, FILE **list) {
    problem task;
    if (given->suite) {
        return !(given->testlist || given->routine || given->m || given->n || given->k || given->group_size > 1) ||
               FAIL("--suite has its own cases, so it takes no --testlist, --routine, --m, --n, --k or --group_size");
    }
    if (given->testlist) {
        return open_list(given, list);
    }
    return (!given->limit || FAIL("--limit needs --suite or --testlist")) && describe_problem(given, &task);
}

static int run_command(const options *given, FILE *list, output_file *results) {
    outcome result;
    if (given->suite) {
        return run_suite(given, results);
    }
    if (list) {
        return run_list(list, given, results);
    }
    if (run_case(given, results, &result)) {
        return 0;
    }
    say_case_failed(repro_command(given));
    return 1;
}

static int refuse(void) {
    fprintf(stderr, "[ERROR] %s\nRun scalemm-bench --help to see what each flag does.\n", failure());
    return EXIT_REFUSED;
}

static int run(const options *given) {
    FILE *list = NULL;
    output_file results;
    bool accepted = accept_command(given, &list) && open_output(given->output_path, &results);
    int failures = accepted ? run_command(given, list, &results) : 0;
    if (list) {
        fclose(list);
    }
    if (!accepted) {
        return refuse();
    }
    if (!close_results(&results)) {
        say("ERROR", "%s", failure());
        failures++;
    }
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    options given = default_options();
    setvbuf(stdout, NULL, _IOLBF, 0);  // Progress shows through a pipe too.
    if (!parse_options(argc, argv, false, &given)) {
        return refuse();
    }
    if (given.help) {
        print_help();
    } else if (given.version) {
        printf("scalemm-bench %s\n", smm_version());
    } else if (given.info) {
        print_info();
    } else {
        return run(&given);
    }
    return EXIT_SUCCESS;
}
