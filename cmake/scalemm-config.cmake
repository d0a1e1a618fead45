# Defines scalemm::scalemm (shared) and scalemm::scalemm_static. The static one needs C among the project's languages.
if(CMAKE_C_COMPILER_LOADED)
    find_package(Threads QUIET)
    find_package(OpenMP QUIET COMPONENTS C)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/scalemm-targets.cmake)
