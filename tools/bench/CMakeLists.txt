add_executable(scalemm-bench
    backend.c case.c info.c inputs.c main.c messages.c numbers.c options.c place.c problem.c refcheck.c results.c
    suites.c testlist.c timing.c)
target_link_libraries(scalemm-bench PRIVATE scalemm::scalemm_static m)

# Only NVIDIA's headers are needed here: the libraries are loaded at run time.
if(SCALEMM_CUDA)
    include(CheckCSourceCompiles)
    target_sources(scalemm-bench PRIVATE loader.c place_cuda.c)
    target_compile_definitions(scalemm-bench PRIVATE BENCH_CUDA)
    target_include_directories(scalemm-bench SYSTEM PRIVATE ${SCALEMM_CUDA_INCLUDE})
    target_link_libraries(scalemm-bench PRIVATE ${CMAKE_DL_LIBS})

    # Adds a peer if its header is found, and is new enough to have `symbol`.
    function(add_peer name header symbol)
        string(TOUPPER ${name} upper)
        find_path(SCALEMM_${upper}_INCLUDE ${header} HINTS ${SCALEMM_CUDA_INCLUDE})
        if(SCALEMM_${upper}_INCLUDE)
            set(CMAKE_REQUIRED_INCLUDES ${SCALEMM_${upper}_INCLUDE} ${SCALEMM_CUDA_INCLUDE})
            set(CMAKE_REQUIRED_QUIET ON)
            check_c_source_compiles("#include <${header}>\nint main(void) { return ${symbol}; }" SCALEMM_HAS_${upper})
        endif()
        if(SCALEMM_HAS_${upper})
            target_sources(scalemm-bench PRIVATE backend_${name}.c)
            target_compile_definitions(scalemm-bench PRIVATE BENCH_${upper})
            target_include_directories(scalemm-bench SYSTEM PRIVATE ${SCALEMM_${upper}_INCLUDE})
        else()
            message(STATUS "scalemm-bench: no usable ${header} in SCALEMM_${upper}_INCLUDE, so no ${name} back end")
        endif()
    endfunction()
    add_peer(cublas cublasLt.h CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F)
    add_peer(cudnn cudnn_graph.h CUDNN_DATA_FP8_E4M3)
endif()

if(SKBUILD)
    install(TARGETS scalemm-bench DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
    install(TARGETS scalemm-bench)
endif()
