# The steps of a mixture-of-experts layer that stand around its products.
target_sources(scalemm_objects PRIVATE steps.c)

smm_add_kernel(moe_gather_bytes SOURCE device/gather.cu ARCHS portable DEFINES SMM_SOURCE_TYPE=SMM_TYPE_NONE)
smm_add_kernel(moe_gather_expanding_fp8 SOURCE device/gather.cu ARCHS portable
               DEFINES SMM_SOURCE_TYPE=SMM_TYPE_NONE SMM_EXPANDS)
foreach(type F32 F16 BF16)
    string(TOLOWER ${type} suffix)
    foreach(step gather gate quantize sum)
        smm_add_kernel(moe_${step}_${suffix} SOURCE device/${step}.cu ARCHS portable
                       DEFINES SMM_SOURCE_TYPE=SMM_TYPE_${type})
    endforeach()
endforeach()
foreach(type F16 BF16)
    string(TOLOWER ${type} suffix)
    foreach(step gather quantize)
        smm_add_kernel(moe_${step}_expanding_${suffix} SOURCE device/${step}.cu ARCHS portable
                       DEFINES SMM_SOURCE_TYPE=SMM_TYPE_${type} SMM_EXPANDS)
    endforeach()
endforeach()
