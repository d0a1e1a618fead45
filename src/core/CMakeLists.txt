target_sources(scalemm_objects PRIVATE
    error.c
)
