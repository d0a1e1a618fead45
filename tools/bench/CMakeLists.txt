add_library(bench_objects OBJECT
    backend.c case.c info.c inputs.c main.c messages.c moe.c numbers.c options.c output_file.c place.c
    problem.c refcheck.c results.c suites.c testlist.c timing.c)
if(SKBUILD)
    # Shared with the Python binding, so that a wheel holds the kernels once.
    target_link_libraries(bench_objects PUBLIC scalemm::scalemm m)
else()
    # Static, so that the command runs wherever it is copied.
    target_link_libraries(bench_objects PUBLIC scalemm::scalemm_static m)
endif()

# Only NVIDIA's headers are needed here: the libraries are loaded at run time.
if(SCALEMM_CUDA)
    include(CheckCSourceCompiles)
    target_sources(bench_objects PRIVATE loader.c place_cuda.c)
    target_compile_definitions(bench_objects PRIVATE BENCH_CUDA)
    target_include_directories(bench_objects SYSTEM PRIVATE ${SCALEMM_CUDA_INCLUDE})
    target_link_libraries(bench_objects PUBLIC ${CMAKE_DL_LIBS})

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
            target_sources(bench_objects PRIVATE backend_${name}.c)
            target_compile_definitions(bench_objects PRIVATE BENCH_${upper})
            target_include_directories(bench_objects SYSTEM PRIVATE ${SCALEMM_${upper}_INCLUDE})
        else()
            message(STATUS "scalemm-bench: no usable ${header} in SCALEMM_${upper}_INCLUDE, so no ${name} back end")
        endif()
    endfunction()
    add_peer(cublas cublasLt.h CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F)
    add_peer(cudnn cudnn_graph.h CUDNN_DATA_FP8_E4M3)
endif()

add_executable(scalemm-bench)
target_link_libraries(scalemm-bench PRIVATE bench_objects)
if(SKBUILD)
    set_target_properties(scalemm-bench PROPERTIES INSTALL_RPATH $ORIGIN)
    install(TARGETS scalemm-bench DESTINATION scalemm)
else()
    install(TARGETS scalemm-bench)
endif()

# The same command over a library that spoils one element, for the tests of --refcheck.
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
    add_executable(scalemm-bench-faulty ${PROJECT_SOURCE_DIR}/tests/bench/faulty_gemm.c)
    target_link_libraries(scalemm-bench-faulty PRIVATE bench_objects)
    target_link_options(scalemm-bench-faulty PRIVATE -Wl,--wrap=smm_gemm)
endif()
