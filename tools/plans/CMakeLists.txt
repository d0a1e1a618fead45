# For developers, so it is not installed.
add_executable(scalemm-plans descriptors.c main.c)
target_link_libraries(scalemm-plans PRIVATE scalemm::scalemm)
# A RUNPATH, unlike an RPATH, lets LD_LIBRARY_PATH name another build.
target_link_options(scalemm-plans PRIVATE LINKER:--enable-new-dtags)
