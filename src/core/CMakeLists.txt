target_sources(scalemm_objects PRIVATE
    checks.c
    descriptor.c
    device.c
    error.c
    features.c
    footprint.c
    moe.c
    moe_descriptor.c
    moe_expansion.c
    moe_plan.c
    moe_products.c
    operand.c
    pack.c
    plan.c
    quantize.c
    rewrite.c
)
