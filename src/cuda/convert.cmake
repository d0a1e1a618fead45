# Quantising, dequantising, repacking and the pre-passes.
target_sources(scalemm_objects PRIVATE convert_job.c prepass.c quantize.c sweep.c sweep_choice.c)

foreach(routine copy dequantize expand items quantize_any)
    smm_add_kernel(convert_${routine} SOURCE kernels/convert/${routine}.cu ARCHS portable)
endforeach()
foreach(type BF16 F16)
    string(TOLOWER ${type} suffix)
    foreach(part cast columns)
        smm_add_kernel(convert_${part}_${suffix} SOURCE kernels/convert/quantize_${part}.cu ARCHS portable
                       DEFINES SMM_SOURCE_TYPE=SMM_TYPE_${type})
    endforeach()
    foreach(case FP8_BLOCKS MX NVFP4)
        string(TOLOWER ${case} part)
        smm_add_kernel(convert_${part}_${suffix} SOURCE kernels/convert/quantize_blocks.cu ARCHS portable
                       DEFINES SMM_SOURCE_TYPE=SMM_TYPE_${type} SMM_CASE=SMM_QUANTIZE_${case})
    endforeach()
endforeach()

smm_add_kernel(sweep_retile SOURCE kernels/convert/sweep_retile.cu ARCHS portable)
set(table ${CMAKE_CURRENT_LIST_DIR}/sweeps.def)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
file(STRINGS ${table} rows REGEX "^SMM_SWEEP")
foreach(row IN LISTS rows)
    string(REGEX MATCHALL "[A-Za-z0-9_]+" values "${row}")
    list(POP_FRONT values macro name file kind source scale result aligned)
    set(archs portable)
    if(kind STREQUAL "FOLD")
        set(archs hopper)  # No other family folds.
    endif()
    smm_add_kernel(${name} SOURCE kernels/convert/sweep_${file}.cu ARCHS ${archs}
                   DEFINES SMM_SOURCE_TYPE=SMM_TYPE_${source} SMM_SCALE_TYPE=SMM_TYPE_${scale}
                           SMM_RESULT_TYPE=SMM_TYPE_${result} SMM_IS_ALIGNED=${aligned})
endforeach()
