# libscalemm_ffi needs only TVM FFI's headers. It links to neither Python nor libtvm_ffi, whose symbols are already in
# the process by the time it is loaded.
if(NOT Python_EXECUTABLE)
    find_package(Python COMPONENTS Interpreter QUIET)
endif()
if(Python_EXECUTABLE)
    # find_spec, since importing tvm_ffi imports PyTorch too.
    execute_process(
        COMMAND ${Python_EXECUTABLE} -c
            "from importlib.util import find_spec; print(find_spec('tvm_ffi').submodule_search_locations[0])"
        OUTPUT_VARIABLE tvm_ffi_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(SCALEMM_TVM_FFI_INCLUDE tvm/ffi/extra/c_env_api.h HINTS ${tvm_ffi_package}/include)
if(NOT SCALEMM_TVM_FFI_INCLUDE)
    if(SKBUILD)
        message(FATAL_ERROR "The Python package needs the headers of apache-tvm-ffi, which were not found")
    endif()
    message(STATUS "scalemm: apache-tvm-ffi was not found, so this build has no Python binding")
    return()
endif()

add_library(scalemm_ffi SHARED
    form.c gemm.c moe.c operand.c pack.c plans.c quantize.c tensor.c tvm.c value.c workspace.c)
target_include_directories(scalemm_ffi SYSTEM PUBLIC ${SCALEMM_TVM_FFI_INCLUDE})
target_include_directories(scalemm_ffi PRIVATE ${PROJECT_SOURCE_DIR}/src)  # For the inline traits of core/formats.h.
target_link_libraries(scalemm_ffi PUBLIC scalemm::scalemm PRIVATE Threads::Threads)
# A thread frees its plans as it ends, which may be after the module is closed.
target_link_options(scalemm_ffi PRIVATE LINKER:-z,nodelete)

set(modules scalemm_ffi)
foreach(preset k 128_k 128_mn)
    add_library(scalemm_tvm_${preset} MODULE tvm_preset.c)
    target_compile_definitions(scalemm_tvm_${preset} PRIVATE PRESET=__tvm_ffi_grouped_gemm_fp8_run_${preset})
    target_link_libraries(scalemm_tvm_${preset} PRIVATE scalemm_ffi)
    list(APPEND modules scalemm_tvm_${preset})
endforeach()

set_target_properties(${modules} PROPERTIES BUILD_RPATH_USE_ORIGIN ON INSTALL_RPATH $ORIGIN)
if(SKBUILD)
    install(TARGETS ${modules} LIBRARY DESTINATION scalemm)
endif()
