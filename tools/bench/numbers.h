// Number formats on the host. They are written apart from the library's, which the checks would otherwise trust.
#ifndef BENCH_NUMBERS_H
#define BENCH_NUMBERS_H

#include "scalemm.h"

int type_bits(smm_type type);
double type_largest(smm_type type);
/// As PyTorch prints it, for the results file.
const char *type_name(smm_type type);

/// The bytes that `count` packed elements take.
size_t type_bytes(smm_type type, int64_t count);

/// Element `index` of a packed array. Infinities read as NaN.
double load_number(smm_type type, const void *array, int64_t index);

/// One unit in the type's last place, at the size of `value`.
double unit_in_last_place(smm_type type, double value);

/// The nearest value of the type, with ties to even; saturates.
double round_to(smm_type type, double value);

/// The bits of the nearest F16 or BF16.
uint16_t encode_16_bits(smm_type type, double value);

/// The next value of the SplitMix64 sequence.
uint64_t next_random(uint64_t *state);

/// Uniform in [0, 1).
double random_fraction(uint64_t *state);
double random_normal(uint64_t *state);

static inline int64_t divide_up(int64_t value, int64_t step) {
    return (value + step - 1) / step;
}

static inline int64_t round_up(int64_t value, int64_t step) {
    return divide_up(value, step) * step;
}

#endif
