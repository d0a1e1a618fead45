# Defines scalemm::scalemm (shared) and scalemm::scalemm_static.
include(${CMAKE_CURRENT_LIST_DIR}/scalemm-targets.cmake)

# Only the static library needs threads and OpenMP, so a project that has neither can still use the shared one.
if(CMAKE_C_COMPILER_LOADED)
    find_package(Threads QUIET)
    find_package(OpenMP QUIET COMPONENTS C)
elseif(CMAKE_CXX_COMPILER_LOADED)
    # OpenMP has one runtime for both languages, but CMake finds it only for those that the project enables.
    find_package(Threads QUIET)
    find_package(OpenMP QUIET COMPONENTS CXX)
    get_target_property(_scalemm_needs scalemm::scalemm_static INTERFACE_LINK_LIBRARIES)
    string(REPLACE "OpenMP_C>" "OpenMP_CXX>" _scalemm_needs "${_scalemm_needs}")
    set_target_properties(scalemm::scalemm_static PROPERTIES INTERFACE_LINK_LIBRARIES "${_scalemm_needs}")
    unset(_scalemm_needs)
endif()
