// Conversions on the CPU: quantising, dequantising, repacking, and the casts of a product's operands.
#ifndef SMM_CPU_QUANTIZE_H
#define SMM_CPU_QUANTIZE_H

#include "core/conversion.h"

size_t smm_cpu_convert_workspace(const smm_conversion *conversion);
smm_status smm_cpu_convert(const smm_conversion *conversion, const smm_device *device, void *stream);

/// Carries out the casts of a product whose counts have been checked, and turns `desc` and `args` into the product of
/// the results. These live in `*memory`, which the caller frees afterwards; it is NULL if there was nothing to cast.
smm_status smm_cpu_cast_operands(smm_gemm_desc *desc, smm_gemm_args *args, int threads, void **memory);

#endif
