# smm_add_kernel(NAME SOURCE file.cu ARCHS hopper|portable [DEFINES A=1 ...])
#
# Compiles one kernel ahead of time and embeds it in the library as `smm_cuda_image smm_image_NAME`. The source names
# its entry point SMM_KERNEL_NAME. One image for each variant keeps builds parallel, and loading cheap.

set(SCALEMM_PORTABLE_ARCHS "80;90;100;120" CACHE STRING "GPU architectures that get machine code of the portable kernels")

set(SCALEMM_FOR_TOOL "" CACHE STRING "racecheck or synccheck: slower barriers in the Hopper kernels, which it can follow")

function(smm_add_kernel name)
    cmake_parse_arguments(PARSE_ARGV 1 kernel "" "SOURCE;ARCHS" "DEFINES")
    if(kernel_ARCHS STREQUAL "hopper")
        set(flags -gencode=arch=compute_90a,code=sm_90a)
    else()
        set(flags "")
        foreach(arch IN LISTS SCALEMM_PORTABLE_ARCHS)
            list(APPEND flags -gencode=arch=compute_${arch},code=sm_${arch})
        endforeach()
        # PTX from 9.0, so that later chips get the waits that dependent launch relies on.
        list(APPEND flags -gencode=arch=compute_90,code=compute_90)
    endif()
    if(SCALEMM_FOR_TOOL AND kernel_ARCHS STREQUAL "hopper")
        string(TOUPPER ${SCALEMM_FOR_TOOL} tool)
        list(APPEND kernel_DEFINES SMM_FOR_${tool})
    endif()
    list(TRANSFORM kernel_DEFINES PREPEND -D)
    list(APPEND flags -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_BINARY_DIR}/kernels
         ${kernel_DEFINES})
    list(JOIN flags "|" flags)
    cmake_path(ABSOLUTE_PATH kernel_SOURCE)
    set(stem ${PROJECT_BINARY_DIR}/kernels/${name})
    set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CompileKernel.cmake)
    add_custom_command(
        OUTPUT ${stem}.c
        BYPRODUCTS ${stem}.fatbin ${stem}.log
        COMMAND ${CMAKE_COMMAND} -DNVCC=${SCALEMM_NVCC} -DNAME=${name} -DSOURCE=${kernel_SOURCE} -DSTEM=${stem}
                -DFLAGS=${flags} -DSTRICT=${SCALEMM_WERROR} -P ${script}
        DEPENDS ${kernel_SOURCE} ${script}
        DEPFILE ${stem}.d
        COMMENT "Compiling kernel ${name}"
        VERBATIM)
    add_custom_target(kernel_${name} DEPENDS ${stem}.c)
    add_dependencies(scalemm_objects kernel_${name})
    target_sources(scalemm_objects PRIVATE ${stem}.c)
endfunction()

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/kernels)
