// From a kind of device to its back end.
#ifndef SMM_CORE_DEVICE_H
#define SMM_CORE_DEVICE_H

#include "core/backend.h"

/// Checks the caller's device, or queries the CPU if that is NULL, and finds its back end.
smm_status smm_device_resolve(const smm_device *given, smm_device *device, const smm_backend **backend);

#endif
