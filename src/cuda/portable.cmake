# One kernel for each row of portable.def, the one that adds up the shares of a split K, and the one that widens A.

set(table ${CMAKE_CURRENT_LIST_DIR}/portable.def)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
file(STRINGS ${table} rows REGEX "^SMM_KERNEL")
foreach(row IN LISTS rows)
    string(REGEX MATCHALL "[A-Za-z0-9_]+" values "${row}")
    list(POP_FRONT values macro name source kind tile_m)
    smm_add_kernel(${name} SOURCE kernels/portable/${source}.cu ARCHS portable
                   DEFINES SMM_KIND=SMM_PORTABLE_${kind} SMM_TILE_M=${tile_m})
endforeach()
smm_add_kernel(portable_reduce SOURCE kernels/portable/reduce.cu ARCHS portable)
target_sources(scalemm_objects PRIVATE portable.c portable_cost.c)
