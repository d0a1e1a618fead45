// Chooses among the sweeps: the small kernels of sweeps.def, for conversions between common layouts.
#ifndef SMM_CUDA_CONVERT_SWEEP_CHOICE_H
#define SMM_CUDA_CONVERT_SWEEP_CHOICE_H

#include "core/conversion.h"
#include "cuda/driver.h"

/// The sweep that can convert the elements, or NULL. A buffer that is not set counts as aligned.
smm_cuda_image *smm_sweep_image(const smm_conversion *conversion);

/// Whether its kernel's argument is a smm_sweep_pair.
bool smm_sweep_takes_pairs(const smm_conversion *conversion);

bool smm_sweeps_share_launch(const smm_conversion *first, const smm_conversion *second);

bool smm_sweep_transposes(const smm_conversion *conversion);

/// K, and the padding that is zeroed.
int64_t smm_sweep_written_k(const smm_conversion *conversion);

/// Whether a sweep can copy the scales of a SMM_CONVERSION_COPY, and zero their padding.
bool smm_sweep_retiles(const smm_conversion *conversion);

/// How many tiles along K each thread of that sweep can take.
int64_t smm_sweep_tiles_at_once(const smm_conversion *conversion);

/// Whether it quantises with scales that a sweep can find: f32 ones, for each 128 of a row or for the whole row.
bool smm_sweep_finds_row_scales(const smm_conversion *conversion);

/// The spans of a row that each warp of its sweep holds at once.
int32_t smm_sweep_held_spans(const smm_conversion *conversion);

#endif
