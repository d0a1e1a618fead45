# A project outside the library's own build, which knows only an installed scalemm.
cmake_minimum_required(VERSION 3.25)
project(uses_scalemm LANGUAGES C)

find_package(scalemm 0.1 REQUIRED)
enable_testing()
foreach(library scalemm scalemm_static)
    add_executable(with_${library} ../../examples/gemm.c)
    target_link_libraries(with_${library} PRIVATE scalemm::${library})
    add_test(NAME ${library} COMMAND with_${library})
endforeach()
