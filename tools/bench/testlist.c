#include "testlist.h"

#include <errno.h>
#include <string.h>

#include "messages.h"

#define BLANKS " \t\f\v"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

/// Also true at the end of the text.
static bool is_blank(char letter) {
    return strchr(BLANKS, letter) != NULL;
}

/// Copies one word without its quoting, and moves both pointers past it.
static bool copy_word(const char **from, char **to) {
    const char *in = *from;
    char *out = *to;
    char quote = 0;
    for (; *in && (quote || !is_blank(*in)); in++) {
        if (*in == quote) {
            quote = 0;
        } else if (!quote && (*in == '\'' || *in == '"')) {
            quote = *in;
        } else if (*in == '\\' && (!quote || (quote == '"' && (in[1] == '"' || in[1] == '\\')))) {
            if (!in[1]) {
                return FAIL("the line ends in a backslash, but a case must be on one line");
            }
            *out++ = *++in;
        } else {
            *out++ = *in;
        }
    }
    if (quote) {
        return FAIL("a %c quote is never closed", quote);
    }
    *out++ = '\0';
    *from = in;
    *to = out;
    return true;
}

bool split_words(const char *line, words *out) {
    out->word[0] = "scalemm-bench";
    out->count = 1;
    char *next = out->storage;
    for (const char *at = line + strspn(line, BLANKS); *at; at += strspn(at, BLANKS)) {
        // After the first word only a lone # starts a comment, so that "--case_tag #1" keeps its value.
        if (*at == '#' && (out->count == 1 || is_blank(at[1]))) {
            break;
        }
        if (out->count > MAX_WORDS) {
            return FAIL("the line has more than %d words", MAX_WORDS);
        }
        out->word[out->count++] = next;
        if (!copy_word(&at, &next)) {
            return false;
        }
    }
    return true;
}

/// Reads up to the line's end, or one byte past the limit. Unlike getline(), scanf() stops at a lone CR too, and takes
/// no memory for a line that never ends.
static size_t read_line(testlist *list) {
    _Static_assert(sizeof list->line == 65537 + 1, "the width in the format");
    int length = 0;
    if (fscanf(list->file, "%65537[^\r\n]%n", list->line, &length) != 1) {
        list->line[0] = '\0';
    }
    list->line_number++;
    return (size_t)length;
}

/// Moves past what is left of the line, and its LF, CRLF or CR.
static void leave_line(FILE *file) {
    int end = fscanf(file, "%*[^\r\n]") == EOF ? EOF : getc(file);
    if (end == '\r' && (end = getc(file)) != '\n') {
        ungetc(end, file);
    }
}

testlist_step testlist_next(testlist *list) {
    while (!feof(list->file)) {
        size_t length = read_line(list);
        if (strlen(list->line) != length) {
            set_failure("line %ld holds a NUL byte, so it is not text; save it as UTF-8", list->line_number);
            return TESTLIST_UNREADABLE;
        }
        leave_line(list->file);
        if (ferror(list->file)) {
            set_failure("%s", strerror(errno));
            return TESTLIST_UNREADABLE;
        }
        if (length > MAX_LINE_BYTES) {
            set_failure("a line may have at most 64 KiB");
            return TESTLIST_BAD_LINE;
        }
        size_t mark = strlen(BYTE_ORDER_MARK);
        if (!split_words(list->line + (strncmp(list->line, BYTE_ORDER_MARK, mark) == 0 ? mark : 0), &list->words)) {
            return TESTLIST_BAD_LINE;
        }
        if (list->words.count > 1) {
            return TESTLIST_CASE;
        }
    }
    return TESTLIST_END;
}
