target_sources(scalemm_objects PRIVATE
    checks.c
    descriptor.c
    device.c
    error.c
    features.c
    footprint.c
    moe.c
    operand.c
    plan.c
    quantize.c
    rewrite.c
)
