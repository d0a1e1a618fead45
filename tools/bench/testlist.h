// Test lists: one case to a line, split into words as a shell would.
#ifndef BENCH_TESTLIST_H
#define BENCH_TESTLIST_H

#include <stdbool.h>
#include <stdio.h>

#define MAX_LINE_BYTES 65536
#define MAX_WORDS 1024

/// As main() gets them: the program's name comes first.
typedef struct words {
    int count;
    char *word[1 + MAX_WORDS];
    char storage[MAX_LINE_BYTES + 1];
} words;

/// Splits a line of at most MAX_LINE_BYTES at blanks, obeying quotes and backslashes. A comment adds no words.
bool split_words(const char *line, words *out);

/// Set `file` and zero the rest.
typedef struct testlist {
    FILE *file;
    long line_number;
    char line[MAX_LINE_BYTES + 2];
    words words;
} testlist;

typedef enum testlist_step {
    TESTLIST_CASE,        ///< `line` and `words` hold the next case.
    TESTLIST_BAD_LINE,    ///< failure() says why; the next line may be good.
    TESTLIST_UNREADABLE,  ///< failure() says why; nothing more can be read.
    TESTLIST_END,
} testlist_step;

/// Moves to the next line that is neither blank nor a comment.
testlist_step testlist_next(testlist *list);

#endif
