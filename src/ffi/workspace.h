// Scratch memory for one call, from wherever the caller keeps its memory.
#ifndef SMM_FFI_WORKSPACE_H
#define SMM_FFI_WORKSPACE_H

#include "tensor.h"

typedef struct ffi_workspace {
    void *data;
    TVMFFIAny tensor;  ///< Owns `data` if a framework allocated it,
    void *heap;        ///< and this does if the C library did.
} ffi_workspace;

/// Finds `bytes` on the device of `beside`. Release the workspace even after a failure.
/// @param source  A tensor to use, a function from a byte count to a tensor, or None for the framework's allocator.
int ffi_acquire_workspace(const TVMFFIAny *source, const ffi_tensor *beside, size_t bytes, ffi_workspace *workspace);

/// May follow the launch at once: frameworks reuse memory in the order of the stream.
void ffi_release_workspace(ffi_workspace *workspace);

#endif
