// A file of a header and rows that replaces an older one only once its first row is stored, and never ends in part of
// a row.
#ifndef BENCH_OUTPUT_FILE_H
#define BENCH_OUTPUT_FILE_H

#include <stdbool.h>
#include <stddef.h>

typedef struct output_file {
    const char *path;  ///< NULL when nothing is to be written.
    int descriptor;
    bool holds_old;  ///< What the file held before this run is still there.
    bool started;
} output_file;

/// Checks that the file can be written, and leaves what it holds.
bool open_output(const char *path, output_file *out);

/// Writes all of `text`, or else leaves the file as it was. The first text replaces what the file held.
bool write_output(output_file *file, const char *text, size_t length);

bool close_output(output_file *file);

#endif
