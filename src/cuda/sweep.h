// Chooses, shapes and launches the sweeps: the small kernels of sweeps.def, for conversions between common layouts.
#ifndef SMM_CUDA_SWEEP_H
#define SMM_CUDA_SWEEP_H

#include "core/conversion.h"

/// Whether a sweep can convert the elements. A buffer that is not set counts as aligned.
bool smm_sweep_takes(const smm_conversion *conversion);

/// Whether one launch can take both.
bool smm_sweeps_share_launch(const smm_conversion *first, const smm_conversion *second);

/// Queues one launch, of one conversion or of two. Call it between smm_cuda_enter() and smm_cuda_leave().
smm_status smm_queue_sweeps(const smm_conversion *const *conversions, int count, const smm_device *device,
                            void *stream);

/// Whether a sweep can copy the scales of a SMM_CONVERSION_COPY, and zero their padding.
bool smm_sweep_retiles(const smm_conversion *conversion);

smm_status smm_queue_retiling(const smm_conversion *conversion, const smm_device *device, void *stream);

#endif
