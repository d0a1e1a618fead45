include(${PROJECT_SOURCE_DIR}/cmake/Kernels.cmake)

# Only the toolkit's headers are used: the driver is loaded at run time.
file(REAL_PATH ${SCALEMM_NVCC} nvcc_path)
cmake_path(GET nvcc_path PARENT_PATH nvcc_folder)
find_path(SCALEMM_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include ${nvcc_folder}/../targets/x86_64-linux/include
          REQUIRED)
target_include_directories(scalemm_objects SYSTEM PRIVATE ${SCALEMM_CUDA_INCLUDE})
target_sources(scalemm_objects PRIVATE backend.c driver.c forcing.c problem.c)
target_compile_definitions(scalemm_objects PRIVATE SMM_WITH_CUDA)
smm_add_kernel(row_runs SOURCE kernels/row_runs.cu ARCHS portable)
include(convert.cmake)
add_subdirectory(hopper)
include(portable.cmake)
include(stream.cmake)
