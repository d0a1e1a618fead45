// Shapes and launches the sweeps that sweep_choice.h finds. Call these between smm_cuda_enter() and smm_cuda_leave().
#ifndef SMM_CUDA_CONVERT_SWEEP_H
#define SMM_CUDA_CONVERT_SWEEP_H

#include "core/conversion.h"

/// Queues one launch, of one conversion or of two that can share it.
smm_status smm_queue_sweeps(const smm_conversion *const *conversions, int count, const smm_device *device,
                            void *stream);

smm_status smm_queue_retiling(const smm_conversion *conversion, const smm_device *device, void *stream);

#endif
