add_custom_target(c_tests DEPENDS example-gemm example-moe)

file(GLOB sources CONFIGURE_DEPENDS test_*.c)
if(NOT SCALEMM_CUDA)
    list(FILTER sources EXCLUDE REGEX "test_launches\\.c$")
endif()
foreach(source IN LISTS sources)
    cmake_path(GET source STEM name)
    add_executable(${name} ${source})
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
    # The static library, since the shared one hides all but the public API.
    target_link_libraries(${name} PRIVATE scalemm::scalemm_static m OpenMP::OpenMP_C)
    add_dependencies(c_tests ${name})
    add_test(NAME ${name} COMMAND ${name})
    # Some tests start more threads than there are cores.
    set_tests_properties(${name} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive TIMEOUT 600)
endforeach()

if(SCALEMM_CUDA)
    target_sources(test_launches PRIVATE ${PROJECT_SOURCE_DIR}/tools/plans/descriptors.c)
    target_include_directories(test_launches PRIVATE ${PROJECT_SOURCE_DIR}/tools/plans)
    target_include_directories(test_launches SYSTEM PRIVATE ${SCALEMM_CUDA_INCLUDE})
endif()
