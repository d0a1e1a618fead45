// Conversions on a GPU: the launches that quantise, dequantise, repack or expand.
#ifndef SMM_CUDA_CONVERT_QUANTIZE_H
#define SMM_CUDA_CONVERT_QUANTIZE_H

#include "core/conversion.h"

/// The back end's `convert_workspace` and `convert`.
size_t smm_cuda_convert_workspace(const smm_conversion *conversion);
smm_status smm_cuda_convert(const smm_conversion *conversion, const smm_device *device, void *stream);

/// Queues several conversions, which share launches where they can. All copying of scales comes first, so that the
/// others may read its result. Call it between smm_cuda_enter() and smm_cuda_leave().
smm_status smm_cuda_queue_conversions(const smm_conversion *const *conversions, int count, const smm_device *device,
                                      void *stream);

/// The launches that those would take. Their buffers need not be set.
int32_t smm_cuda_count_launches(const smm_conversion *const *conversions, int count);

#endif
