# `cmake --install`: the header, both libraries, a CMake package and a pkg-config file. The result can be moved.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/scalemm)
install(FILES include/scalemm.h TYPE INCLUDE)
install(TARGETS scalemm scalemm_static EXPORT scalemm-targets)
install(EXPORT scalemm-targets NAMESPACE scalemm:: DESTINATION ${package_folder})
write_basic_package_version_file(scalemm-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/scalemm-config.cmake ${PROJECT_BINARY_DIR}/scalemm-config-version.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH headers_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/scalemm.pc.in scalemm.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/scalemm.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
