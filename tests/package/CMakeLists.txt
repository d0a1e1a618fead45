# A project outside the library's own build, which knows only an installed scalemm.
cmake_minimum_required(VERSION 3.25)
set(LANGUAGE C CACHE STRING "The one language of the project: C or CXX")
project(uses_scalemm LANGUAGES ${LANGUAGE})
set(C_source ../../examples/gemm.c)
set(CXX_source gemm.cpp)

find_package(scalemm 0.1 REQUIRED)
enable_testing()
foreach(library scalemm scalemm_static)
    add_executable(with_${library} ${${LANGUAGE}_source})
    target_link_libraries(with_${library} PRIVATE scalemm::${library})
    add_test(NAME ${library} COMMAND with_${library})
endforeach()
