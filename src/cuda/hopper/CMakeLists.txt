target_sources(scalemm_objects PRIVATE cost.c family.c launch.c legality.c)

smm_add_kernel(group_maps SOURCE device/group_maps.cu ARCHS hopper)
set(defines LOOP=SMM_LOOP_@loop@ TILE_M=@m@ TILE_N=@n@ TILE_K=@k@ RESIDENTS=@residents@ TEAMS=@teams@ A=SMM_TYPE_@a@
    B=SMM_TYPE_@b@ A_SCALES=SMM_TYPE_@a_scales@ B_SCALES=SMM_TYPE_@b_scales@
    EXTRAS=SMM_EXTRAS_@extras@)
list(TRANSFORM defines PREPEND SMM_VARIANT_)
smm_add_kernel_table(kernels.def COLUMNS loop m n k residents teams a b a_scales b_scales extras
                     SOURCE device/gemm.cu ARCHS hopper DEFINES ${defines})
