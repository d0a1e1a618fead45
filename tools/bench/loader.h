// Loads NVIDIA's libraries at run time, so that the command starts without them.
#ifndef BENCH_LOADER_H
#define BENCH_LOADER_H

#include <stdbool.h>

/// Give each of these a list of functions, to get a struct of pointers and the names to fill it from. The headers'
/// macros apply on the way, so that a versioned function gets its versioned name.
#define FUNCTION_POINTER(function) __typeof__(function) *function;  // NOLINT(bugprone-macro-parentheses)
#define FUNCTION_NAME(function) FUNCTION_NAME_TEXT(function),
#define FUNCTION_NAME_TEXT(function) #function

/// Opens the first of `files` on the loader's path or in the CUDA toolkit, and fills `pointers`. Both lists end in
/// NULL.
bool load_functions(const char *const *files, const char *const *names, void *pointers);

#endif
