target_sources(scalemm_objects PRIVATE
    backend.c
    device.c
    epilogue.c
    quantize.c
    reference.c
    schedule.c
    segments.c
    threads.c
)
