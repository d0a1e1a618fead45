# Quantising, dequantising, repacking and the pre-passes.
target_sources(scalemm_objects PRIVATE job.c quantize.c sweep.c sweep_choice.c)

foreach(routine copy dequantize expand items pack quantize_any quantize_result unpack_values)
    smm_add_kernel(convert_${routine} SOURCE device/${routine}.cu ARCHS portable)
endforeach()
smm_add_kernel(convert_widen SOURCE device/widen.cu ARCHS hopper)
foreach(type BF16 F16)
    string(TOLOWER ${type} suffix)
    foreach(part cast columns)
        smm_add_kernel(convert_${part}_${suffix} SOURCE device/quantize_${part}.cu ARCHS portable
                       DEFINES SMM_SOURCE_TYPE=SMM_TYPE_${type})
    endforeach()
    foreach(case FP8_BLOCKS MX NVFP4)
        string(TOLOWER ${case} part)
        smm_add_kernel(convert_${part}_${suffix} SOURCE device/quantize_blocks.cu ARCHS portable
                       DEFINES SMM_SOURCE_TYPE=SMM_TYPE_${type} SMM_CASE=SMM_QUANTIZE_${case})
    endforeach()
endforeach()

smm_add_kernel(sweep_retile SOURCE device/sweep_retile.cu ARCHS portable)
smm_add_kernel_table(sweeps.def COLUMNS file conversion source scale result aligned spans archs
                     SOURCE device/sweep_@file@.cu ARCHS @archs@
                     DEFINES SMM_SOURCE_TYPE=SMM_TYPE_@source@ SMM_SCALE_TYPE=SMM_TYPE_@scale@
                             SMM_RESULT_TYPE=SMM_TYPE_@result@ SMM_IS_ALIGNED=@aligned@ SMM_HELD_SPANS=@spans@)
