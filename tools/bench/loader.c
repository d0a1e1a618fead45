#include "loader.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "messages.h"

static void *open_library(const char *file) {
    void *library = dlopen(file, RTLD_NOW);
    if (!library) {
        set_failure("%s (LD_LIBRARY_PATH can name its folder)", dlerror());
        const char *toolkit = getenv("CUDA_HOME");
        char path[4096];
        snprintf(path, sizeof path, "%s/lib64/%s", toolkit ? toolkit : "/usr/local/cuda", file);
        library = dlopen(path, RTLD_NOW);
    }
    return library;
}

bool load_functions(const char *const *files, const char *const *names, void *pointers) {
    void *library = NULL;
    for (; !library && *files; files++) {
        library = open_library(*files);
    }
    for (size_t i = 0; library && names[i]; i++) {
        void *function = dlsym(library, names[i]);
        if (!function) {
            return FAIL("%s is too old: it lacks %s", files[-1], names[i]);
        }
        memcpy((char *)pointers + i * sizeof function, &function, sizeof function);
    }
    return library != NULL;
}
