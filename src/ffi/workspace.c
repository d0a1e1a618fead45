#include "workspace.h"

#include <stdlib.h>
#include <tvm/ffi/extra/c_env_api.h>

static int use_tensor(const TVMFFIAny *value, const ffi_tensor *beside, size_t bytes, ffi_workspace *workspace) {
    ffi_tensor tensor;
    FFI_TRY(ffi_read_tensor(value, "workspace", &tensor));
    FFI_TRY(ffi_require(&tensor));
    FFI_TRY(ffi_check_device(&tensor, beside));
    workspace->data = tensor.data;
    return ffi_check_buffer(&tensor, bytes, "this call");
}

int ffi_acquire_workspace(const TVMFFIAny *source, const ffi_tensor *beside, size_t bytes, ffi_workspace *workspace) {
    *workspace = (ffi_workspace){0};
    if (bytes == 0) {
        return 0;
    }
    int64_t length = (int64_t)bytes;
    if (source->type_index == kTVMFFIFunction) {
        TVMFFIAny size = ffi_int(length);
        FFI_TRY(TVMFFIFunctionCall(source->v_obj, &size, 1, &workspace->tensor));
    } else if (source->type_index != kTVMFFINone) {
        return use_tensor(source, beside, bytes, workspace);
    } else if (beside->device.device_type == kDLCPU && TVMFFIEnvGetDLPackManagedTensorAllocator() == NULL) {
        workspace->data = workspace->heap = malloc(bytes);
        if (workspace->heap == NULL) {
            ffi_raise("MemoryError", "no memory for a workspace of %zu bytes", bytes);
            return -1;
        }
        return 0;
    } else {
        DLTensor prototype = {.device = beside->device, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &length};
        FFI_TRY(TVMFFIEnvTensorAlloc(&prototype, &workspace->tensor.v_ptr));
        workspace->tensor.type_index = kTVMFFITensor;
    }
    return use_tensor(&workspace->tensor, beside, bytes, workspace);
}

void ffi_release_workspace(ffi_workspace *workspace) {
    ffi_release(&workspace->tensor);
    free(workspace->heap);
}
