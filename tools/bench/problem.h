// What a routine asks for: shapes, formats and the values of its inputs. Describing a problem allocates nothing.
#ifndef BENCH_PROBLEM_H
#define BENCH_PROBLEM_H

#include "options.h"
#include "scalemm.h"

/// A or B: one matrix for each group, drawn in 16 bits and then stored in `format`.
typedef struct operand {
    int64_t rows;
    smm_matrix source;
    double deviation;  ///< Of normal values; 0 for values uniform in [0, 1).
    uint64_t seed;
    smm_operand format;  ///< All strides are written out, those of groups too.
    int64_t scale_count;
    smm_scale_rule rule;  ///< GIVEN means one scale: the source's amax over the type's largest, or 1 if `unit_scale`.
    bool unit_scale;
    bool has_global_scale;  ///< NVFP4. The product's alpha undoes it.
    bool expanded;          ///< Quantised to `format`, but handed over as packed bf16.
    bool is_constant;       ///< A layer's weight. It is also packed, unless `packing` is 0.
    uint32_t packing;
    size_t packed_bytes;
} operand;

typedef struct problem {
    int64_t m;  ///< Rows of each group.
    int64_t used_rows;
    int64_t n, k, groups;
    /// Not 0 for a layer of `groups` experts of width n, which takes m tokens of length k.
    int64_t top_k;
    int64_t used_experts;  ///< Those that get a token, once the routes are drawn.
    smm_grouping grouping;
    operand a, b;
    smm_type out_type;
    smm_activation activation;
    bool has_bias;
    double least_cosine;  ///< Against the product of the sources; 0 for no such check.
} problem;

/// Fails if the options break a rule of their routine.
bool describe_problem(const options *given, problem *out);

/// Stores an operand with K contiguous, in rows of `row_stride` elements.
void store_k_major(operand *which, smm_type type, int64_t row_stride);

/// Gives an operand f32 scales, of which each group has its own matrix; `padding` rounds up its contiguous axis.
void use_block_scales(const problem *task, operand *which, int64_t block_rows, int64_t block_k, bool k_major,
                      int64_t padding);

smm_gemm_desc gemm_desc(const problem *task);

/// The type that is multiplied, after any cast.
smm_type multiplied_type(const operand *which);

double problem_flops(const problem *task);

/// The rows in use of operands and result, in all groups, without scales.
double problem_bytes(const problem *task);

#endif
