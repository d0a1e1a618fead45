target_sources(scalemm_objects PRIVATE
    backend.c
    device.c
    epilogue.c
    moe.c
    quantize.c
    reference.c
    schedule.c
    segments.c
    threads.c
    tuned/plain.c
)

# Only these files may use more than the baseline instructions: the plan asks the processor before choosing one.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    set(avx2_options -mavx2 -mfma -mf16c)
    set(avx512_options ${avx2_options} -mavx512f -mavx512vl -mavx512bw -mavx512dq)
    foreach(set avx2 avx512)
        target_sources(scalemm_objects PRIVATE tuned/${set}.c)
        set_source_files_properties(tuned/${set}.c TARGET_DIRECTORY scalemm_objects
                                    PROPERTIES COMPILE_OPTIONS "${${set}_options}")
    endforeach()
endif()
