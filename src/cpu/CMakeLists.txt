target_sources(scalemm_objects PRIVATE
)
