add_custom_target(c_tests DEPENDS example-gemm example-moe)

file(GLOB sources CONFIGURE_DEPENDS test_*.c)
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
