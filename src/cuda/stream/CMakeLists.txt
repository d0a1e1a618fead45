target_sources(scalemm_objects PRIVATE cost.c family.c launch.c legality.c)

smm_add_kernel_table(kernels.def COLUMNS a b m n k routed SOURCE device/gemm.cu ARCHS portable
                     DEFINES SMM_A=SMM_STREAM_@a@ SMM_B=SMM_STREAM_@b@ SMM_TILE_M=@m@ SMM_TILE_N=@n@ SMM_STEP_K=@k@
                             SMM_ROUTED=@routed@)
