# One kernel for each row of stream.def.

set(table ${CMAKE_CURRENT_LIST_DIR}/stream.def)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
file(STRINGS ${table} rows REGEX "^SMM_KERNEL")
foreach(row IN LISTS rows)
    string(REGEX MATCHALL "[A-Za-z0-9_]+" values "${row}")
    list(POP_FRONT values macro name a b tile_m tile_n step_k)
    smm_add_kernel(${name} SOURCE kernels/stream/gemm.cu ARCHS portable
                   DEFINES SMM_A=SMM_STREAM_${a} SMM_B=SMM_STREAM_${b} SMM_TILE_M=${tile_m} SMM_TILE_N=${tile_n}
                           SMM_STEP_K=${step_k})
endforeach()
target_sources(scalemm_objects PRIVATE stream.c)
