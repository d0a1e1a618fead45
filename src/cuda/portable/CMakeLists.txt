target_sources(scalemm_objects PRIVATE cost.c family.c launch.c legality.c)

smm_add_kernel(portable_reduce SOURCE device/reduce.cu ARCHS portable)
smm_add_kernel_table(kernels.def COLUMNS source kind m SOURCE device/@source@.cu ARCHS portable
                     DEFINES SMM_KIND=SMM_PORTABLE_@kind@ SMM_TILE_M=@m@)
