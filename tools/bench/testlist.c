#include "testlist.h"

#include <errno.h>
#include <string.h>

#include "messages.h"

/// The length of the blank at `text`, or 0. No-break spaces come with text pasted from a web page, and a byte-order
/// mark can start any line of lists that were joined.
static size_t blank_length(const char *text) {
    static const char *const blanks[] = {" ", "\t", "\f", "\v", "\xC2\xA0", "\xEF\xBB\xBF"};
    for (size_t i = 0; i < COUNT_OF(blanks); i++) {
        if (strncmp(text, blanks[i], strlen(blanks[i])) == 0) {
            return strlen(blanks[i]);
        }
    }
    return 0;
}

static const char *skip_blanks(const char *text) {
    while (blank_length(text)) {
        text += blank_length(text);
    }
    return text;
}

/// Copies one word without its quoting, and moves both pointers past it.
static bool copy_word(const char **from, char **to) {
    const char *in = *from;
    char *out = *to;
    char quote = 0;
    for (; *in && (quote || !blank_length(in)); in++) {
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
    out->count = 0;
    if (strlen(line) > MAX_LINE_BYTES) {
        return FAIL("the line is longer than 64 KiB");
    }
    char *next = out->storage;
    for (const char *at = skip_blanks(line); *at; at = skip_blanks(at)) {
        // After the first word only a lone # starts a comment, so that "--case_tag #1" keeps its value.
        if (*at == '#' && (out->count == 0 || !at[1] || blank_length(at + 1))) {
            break;
        }
        if (out->count == MAX_WORDS) {
            return FAIL("the line has more than %d words", MAX_WORDS);
        }
        out->word[out->count++] = next;
        if (!copy_word(&at, &next)) {
            return false;
        }
    }
    return true;
}

/// Reads up to LF, CRLF, CR or the end, keeping what fits. Returns the line's full length, or -1 after the last.
static long read_line(testlist *list) {
    long length = 0;
    int byte = getc(list->file);
    if (byte == EOF) {
        return -1;
    }
    for (; byte != EOF && byte != '\n' && byte != '\r'; byte = getc(list->file), length++) {
        if (length < MAX_LINE_BYTES) {
            list->line[length] = (char)byte;
        }
    }
    if (byte == '\r') {
        byte = getc(list->file);
        if (byte != '\n') {
            ungetc(byte, list->file);
        }
    }
    list->line[length < MAX_LINE_BYTES ? length : MAX_LINE_BYTES] = '\0';
    list->line_number++;
    return length;
}

testlist_step testlist_next(testlist *list) {
    do {
        long length = read_line(list);
        if (ferror(list->file)) {
            set_failure("%s", strerror(errno));
            return TESTLIST_UNREADABLE;
        }
        if (length < 0) {
            return TESTLIST_END;
        }
        if (length > MAX_LINE_BYTES) {
            set_failure("the line has %ld bytes but may have at most 64 KiB", length);
            return TESTLIST_BAD_LINE;
        }
        if (strlen(list->line) != (size_t)length) {
            set_failure("line %ld holds a NUL byte, as UTF-16 and binary files do; save it as UTF-8",
                        list->line_number);
            return TESTLIST_UNREADABLE;
        }
        if (!split_words(list->line, &list->words)) {
            return TESTLIST_BAD_LINE;
        }
    } while (list->words.count == 0);
    return TESTLIST_CASE;
}
