# Quantising, dequantising, repacking and the pre-passes.
target_sources(scalemm_objects PRIVATE convert_job.c prepass.c quantize.c)

foreach(routine copy dequantize expand items quantize_any)
    smm_add_kernel(convert_${routine} SOURCE kernels/convert/${routine}.cu ARCHS portable)
endforeach()
foreach(type BF16 F16)
    string(TOLOWER ${type} suffix)
    foreach(part blocks cast columns)
        smm_add_kernel(convert_${part}_${suffix} SOURCE kernels/convert/quantize_${part}.cu ARCHS portable
                       DEFINES SMM_SOURCE_TYPE=SMM_TYPE_${type})
    endforeach()
endforeach()
