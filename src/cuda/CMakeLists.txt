include(${PROJECT_SOURCE_DIR}/cmake/Kernels.cmake)

# Only the toolkit's headers are used: the driver is loaded at run time.
file(REAL_PATH ${SCALEMM_NVCC} nvcc_path)
cmake_path(GET nvcc_path PARENT_PATH nvcc_folder)
find_path(SCALEMM_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include ${nvcc_folder}/../targets/x86_64-linux/include
          REQUIRED)
target_include_directories(scalemm_objects SYSTEM PRIVATE ${SCALEMM_CUDA_INCLUDE})
target_sources(scalemm_objects PRIVATE backend.c driver.c)
target_compile_definitions(scalemm_objects PRIVATE SMM_WITH_CUDA)
foreach(folder plan device convert hopper portable stream moe)
    add_subdirectory(${folder})
endforeach()
smm_add_empty_images()
