# Compiles kernels ahead of time, and embeds each in the library as `smm_cuda_image smm_image_NAME`. A source names its
# entry point SMM_KERNEL_NAME. One image for each variant keeps builds parallel, and loading cheap.

set(SCALEMM_KERNELS "" CACHE STRING
    "A regular expression. Only kernels whose FOLDER/NAME it matches are compiled; launching another is an error")
set(SCALEMM_PORTABLE_ARCHS "80;90;100;120" CACHE STRING "GPU architectures that get machine code of the portable kernels")
set(SCALEMM_FOR_TOOL "" CACHE STRING "initcheck, racecheck or synccheck: slower Hopper kernels, which it can follow")
if(SCALEMM_FOR_TOOL)
    string(TOUPPER SMM_FOR_${SCALEMM_FOR_TOOL} smm_tool_define)
    target_compile_definitions(scalemm_objects PRIVATE ${smm_tool_define})
endif()

function(smm_architecture_flags archs result)
    set(flags "")
    if(archs STREQUAL "hopper")
        list(APPEND flags -gencode=arch=compute_90a,code=sm_90a)
        if(SCALEMM_FOR_TOOL)
            list(APPEND flags -D${smm_tool_define})
        endif()
    else()
        foreach(arch IN LISTS SCALEMM_PORTABLE_ARCHS)
            list(APPEND flags -gencode=arch=compute_${arch},code=sm_${arch})
        endforeach()
        # PTX from 9.0, so that later chips get the waits that dependent launch relies on.
        list(APPEND flags -gencode=arch=compute_90,code=compute_90)
    endif()
    set(${result} ${flags} PARENT_SCOPE)
endfunction()

# smm_add_kernel(NAME SOURCE file.cu ARCHS hopper|portable [DEFINES A=1 ...])
#
# The target `kernels_FOLDER` builds those of the calling folder, and `kernel_NAME` this one.
function(smm_add_kernel name)
    cmake_parse_arguments(PARSE_ARGV 1 kernel "" "SOURCE;ARCHS" "DEFINES")
    cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
    set(stem ${PROJECT_BINARY_DIR}/kernels/${name})
    if(kernel_ARCHS STREQUAL "hopper")
        set_property(GLOBAL APPEND PROPERTY smm_kernels_for_hopper ${name})
    endif()
    if(SCALEMM_KERNELS AND NOT "${folder}/${name}" MATCHES "${SCALEMM_KERNELS}")
        set_property(GLOBAL APPEND_STRING PROPERTY smm_empty_images
                     "smm_cuda_image smm_image_${name} = {.name = \"${name}\"};\n")
        return()
    endif()
    smm_architecture_flags(${kernel_ARCHS} flags)
    list(TRANSFORM kernel_DEFINES PREPEND -D)
    list(APPEND flags -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_BINARY_DIR}/kernels
         ${kernel_DEFINES})
    list(JOIN flags "|" flags)
    cmake_path(ABSOLUTE_PATH kernel_SOURCE)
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
    if(NOT TARGET kernels_${folder})
        add_custom_target(kernels_${folder})
        add_dependencies(scalemm_objects kernels_${folder})
    endif()
    add_dependencies(kernels_${folder} kernel_${name})
    target_sources(scalemm_objects PRIVATE ${stem}.c)
endfunction()

# smm_add_kernel_table(FILE COLUMNS column ... SOURCE file.cu ARCHS hopper|portable [DEFINES A=1 ...])
#
# Adds a kernel for each row of a table that the host code includes too. A row is a macro call whose first argument is
# the kernel's name. COLUMNS names the others, and `@column@` in any later argument stands for the row's value.
function(smm_add_kernel_table table)
    cmake_parse_arguments(PARSE_ARGV 1 each "" "SOURCE;ARCHS" "COLUMNS;DEFINES")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
    file(STRINGS ${table} rows REGEX "^SMM_")
    foreach(row IN LISTS rows)
        string(REGEX MATCHALL "[A-Za-z0-9_]+" values "${row}")
        list(POP_FRONT values macro name ${each_COLUMNS})
        string(CONFIGURE "SOURCE;${each_SOURCE};ARCHS;${each_ARCHS};DEFINES;${each_DEFINES}" arguments @ONLY)
        smm_add_kernel(${name} ${arguments})
    endforeach()
endfunction()

# Defines the images that SCALEMM_KERNELS has left out. Call it after all kernels are added.
function(smm_add_empty_images)
    get_property(images GLOBAL PROPERTY smm_empty_images)
    set(source ${PROJECT_BINARY_DIR}/kernels/empty_images.c)
    file(CONFIGURE OUTPUT ${source} CONTENT "#include \"cuda/driver.h\"\n${images}")
    target_sources(scalemm_objects PRIVATE ${source})
endfunction()

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/kernels)
