// Packed weights: which layout a product gets, and the entry points that make and undo it.
#include "core/pack.h"

#include "core/checks.h"
#include "core/descriptor.h"
#include "core/device.h"

enum { PACKED_ALIGNMENT = 16, SCRATCH_ALIGNMENT = 128, PACKING_CAPABILITY = 90, LONGEST_K = 1 << 24 };

// ---- Layouts ----

// These take a descriptor whose B is resolved.
static int64_t group_count(const smm_gemm_desc *desc) {
    return smm_b_has_group_axis(desc->grouping) ? desc->groups : 1;
}

static bool holds_format(smm_packing_kind kind, const smm_operand *b) {
    const smm_scales *scales = &b->scales;
    const bool is_int4 = b->type == SMM_TYPE_I4 && smm_type_is_in(scales->type, SMM_TYPES_16_BIT);
    switch (kind) {
        case SMM_PACKING_NVFP4:
            return b->type == SMM_TYPE_E2M1 && scales->type == SMM_TYPE_E4M3 && scales->block_k == 16;
        case SMM_PACKING_MXFP4:
        case SMM_PACKING_MXFP4_FOR_FP8:
            return b->type == SMM_TYPE_E2M1 && scales->type == SMM_TYPE_E8M0 && scales->block_k == 32;
        case SMM_PACKING_INT4:
            return is_int4 && scales->block_k % 128 == 0;
        case SMM_PACKING_INT4_G32:
            return is_int4 && scales->block_k == 32;
        case SMM_PACKING_NONE:
            break;
    }
    return false;
}

static bool holds(smm_packing_kind kind, const smm_gemm_desc *desc) {
    const smm_operand *b = &desc->b;
    const double runs = (double)smm_ceil_div(desc->n, SMM_BAND_ROWS) * (double)desc->k / SMM_RUN_K;
    return holds_format(kind, b) && b->scales.block_rows == 1 && b->row_order == SMM_ROWS_IN_ORDER &&
           !smm_groups_along_k(desc->grouping) && runs > 0 && runs * (double)group_count(desc) <= INT32_MAX &&
           desc->k % smm_slab_k(kind) == 0 && desc->k <= LONGEST_K;
}

static bool has_aligned_rows(const smm_operand *b) {
    return b->alignment >= PACKED_ALIGNMENT && (b->row_stride | b->group_stride) / 2 % PACKED_ALIGNMENT == 0;
}

// The count of groups is left out, so that any range of them is a packed buffer too.
static uint32_t packing_of(uint32_t kind_and_flags, const smm_gemm_desc *desc) {
    const int64_t facts[] = {desc->n, desc->k, desc->b.scales.type, smm_min(desc->b.scales.block_k, desc->k),
                             desc->b_zero_points.type};
    uint64_t digest = 0;
    for (size_t i = 0; i < sizeof facts / sizeof facts[0]; i++) {
        digest = (digest + (uint64_t)facts[i]) * UINT64_C(0x9E3779B97F4A7C15);
    }
    return kind_and_flags | (uint32_t)(digest >> 37) << SMM_PACKING_DIGEST_SHIFT;
}

static smm_status check_packing(const smm_gemm_desc *desc) {
    const uint32_t kind_and_flags = desc->b_packing % (1U << SMM_PACKING_DIGEST_SHIFT);
    const bool halves_fit = (desc->b_packing & SMM_PACKING_PAIRS_HALVES) == 0 || desc->n % 2 == 0;
    if (!holds(smm_packing_kind_of(desc->b_packing), desc) || !halves_fit ||
        desc->b_packing != packing_of(kind_and_flags, desc)) {
        return smm_fail(SMM_ERROR_INVALID,
                        "b_packing is %" PRIu32 ", which was not made for a B of this format with n = %" PRId64
                        " and k = %" PRId64 "; take it from smm_pack_query()",
                        desc->b_packing, desc->n, desc->k);
    }
    return SMM_OK;
}

// Scales of A that change along K need a kernel that applies them in its loop. MXFP4 by MXFP4 is faster folded.
static bool suits_input(smm_packing_kind kind, const smm_operand *a) {
    const smm_type type = a->cast_type != SMM_TYPE_NONE ? a->cast_type : a->type;
    const bool is_plain_fp8 = type == SMM_TYPE_E4M3 && !smm_type_is_in(a->scales.type, SMM_TYPES_BYTE_SCALES);
    if (kind == SMM_PACKING_MXFP4_FOR_FP8 || (smm_packing_is_int4(kind) && is_plain_fp8)) {
        return is_plain_fp8;
    }
    return smm_type_is_in(a->scales.type, SMM_TYPES_BYTE_SCALES)
               ? !(kind == SMM_PACKING_MXFP4 && type == SMM_TYPE_E2M1 && a->scales.type == SMM_TYPE_E8M0)
               : smm_type_is_in(type, SMM_TYPES_16_BIT);
}

// ---- The plain B in scratch memory ----

typedef struct plain_sizes {
    int64_t data;
    int64_t scales;
    int64_t zero_points;
} plain_sizes;

static plain_sizes plain_bytes(const smm_gemm_desc *desc) {
    const int64_t rows = group_count(desc) * desc->n;
    const int64_t blocks = rows * smm_ceil_div(desc->k, desc->b.scales.block_k);
    return (plain_sizes){smm_round_up(rows * desc->k / 2, SCRATCH_ALIGNMENT),
                         smm_round_up(smm_type_bytes(desc->b.scales.type, blocks), SCRATCH_ALIGNMENT),
                         smm_round_up(smm_type_bytes(desc->b_zero_points.type, blocks), SCRATCH_ALIGNMENT)};
}

size_t smm_unpacked_bytes(const smm_gemm_desc *desc) {
    const plain_sizes bytes = plain_bytes(desc);
    return (size_t)(bytes.data + bytes.scales + bytes.zero_points);
}

static smm_pack_job job_of(smm_pack_step step, const smm_gemm_desc *desc, const smm_pack_args *args) {
    return (smm_pack_job){.step = step,
                          .layout = smm_packed_layout_of(desc),
                          .groups = (int32_t)group_count(desc),
                          .k_blocks = (int32_t)smm_ceil_div(desc->k, desc->b.scales.block_k),
                          .plain = desc->b,
                          .zero_points = desc->b_zero_points,
                          .args = *args};
}

smm_pack_job smm_unpacking_job(const smm_gemm_desc *desc, void *scratch, smm_gemm_args *args) {
    const plain_sizes bytes = plain_bytes(desc);
    const smm_pack_args buffers = {.data = scratch,
                                   .scales = (char *)scratch + bytes.data,
                                   .zero_points = (char *)scratch + bytes.data + bytes.scales,
                                   .packed = (void *)args->b.data};
    args->b.data = buffers.data;
    args->b.scales = buffers.scales;
    args->b_zero_points = buffers.zero_points;
    return job_of(SMM_UNPACK_PIECES, desc, &buffers);
}

void smm_packing_clear_strides(smm_gemm_desc *desc) {
    smm_operand *b = &desc->b;
    b->row_stride = b->k_stride = b->group_stride = 0;
    b->alignment = b->scales_alignment = PACKED_ALIGNMENT;
    b->scales = (smm_scales){.type = b->scales.type, .block_rows = b->scales.block_rows, .block_k = b->scales.block_k};
    desc->b_zero_points = (smm_matrix){.type = desc->b_zero_points.type};
}

static smm_footprint packed_footprint(const smm_gemm_desc *desc) {
    smm_footprint footprint = smm_footprint_of_array(group_count(desc) * smm_packed_layout_of(desc).group_bytes, 1);
    footprint.alignment = PACKED_ALIGNMENT;
    return footprint;
}

smm_status smm_packing_resolve(const smm_gemm_desc *desc, smm_operand_footprints *footprints) {
    SMM_TRY(check_packing(desc));
    footprints->data = packed_footprint(desc);
    footprints->scales = footprints->zero_points = (smm_footprint){0};
    return SMM_OK;
}

// ---- Entry points ----

smm_status smm_pack_query(const smm_gemm_desc *desc, const smm_device *device, smm_pack_info *info) {
    SMM_TRY(smm_check_struct("info", info, SMM_FIRST_SIZE(smm_pack_info, packed_bytes)));
    smm_gemm_desc plain;
    smm_operand_footprints footprints;
    smm_device target = {.kind = SMM_DEVICE_CPU};
    SMM_TRY(smm_gemm_resolve_plain_b(desc, &plain, &footprints));
    SMM_TRY(smm_check_range("", "activation", plain.activation, 0, SMM_LAST_ACTIVATION));
    if (device) {  // It needs no back end, so a build without CUDA answers too.
        SMM_TRY(smm_read_struct("device", device, SMM_FIRST_SIZE(smm_device, name), &target, sizeof target));
    }
    smm_pack_info result = {.size = sizeof result};
    const bool pairs_halves = smm_gating_of(plain.activation) == SMM_GATING_HALVES && plain.n % 2 == 0;
    const bool can_pack = target.kind == SMM_DEVICE_CUDA && target.capability == PACKING_CAPABILITY &&
                          has_aligned_rows(&plain.b) && group_count(&plain) > 0;
    for (smm_packing_kind kind = SMM_PACKING_NVFP4; can_pack && kind <= SMM_PACKING_INT4_G32; kind++) {
        if (holds(kind, &plain) && suits_input(kind, &plain.a)) {
            plain.b_packing = packing_of(kind | (pairs_halves ? SMM_PACKING_PAIRS_HALVES : 0), &plain);
            result.packing = plain.b_packing;
            result.packed_bytes = packed_footprint(&plain).bytes;
        }
    }
    smm_write_struct(info, &result, sizeof result);
    return SMM_OK;
}

static smm_status check_buffers(bool unpacks, const smm_gemm_desc *desc, const smm_operand_footprints *footprints,
                                const smm_pack_args *args) {
    const smm_footprint packed = packed_footprint(desc);
    const smm_footprint changed = smm_footprint_of_array(!unpacks, sizeof(int32_t));
    const smm_buffer of_packed[] = {{"packed", args->packed, &packed}, {"changed", args->changed, &changed}};
    const smm_buffer of_plain[] = {{"data", args->data, &footprints->data},
                                   {"scales", args->scales, &footprints->scales},
                                   {"zero_points", args->zero_points, &footprints->zero_points}};
    for (int i = 0; unpacks && i < 3; i++) {
        if (!smm_footprint_is_nested(of_plain[i].footprint)) {
            return smm_fail(SMM_ERROR_INVALID, "the strides of %s make its elements overlap, so it cannot be written",
                            of_plain[i].name);
        }
    }
    const smm_buffer packing[] = {of_packed[0], of_packed[1], of_plain[0], of_plain[1], of_plain[2]};
    const smm_buffer unpacking[] = {of_plain[0], of_plain[1], of_plain[2], of_packed[0]};
    return unpacks ? smm_check_buffers(unpacking, 4, 3) : smm_check_buffers(packing, 5, 2);
}

static smm_status check_values(const smm_gemm_desc *desc, const smm_operand_footprints *footprints,
                               const smm_pack_args *args) {
    SMM_TRY(smm_check_type("args.", "values_type", args->values_type, SMM_TYPES_16_BIT));
    const smm_footprint packed = packed_footprint(desc);
    smm_footprint values = smm_footprint_of_array(group_count(desc) * desc->n * desc->k, 2);
    values.alignment = PACKED_ALIGNMENT;
    const smm_buffer buffers[] = {{"data", args->data, &values},
                                  {"packed", args->packed, &packed},
                                  {"global_scale", args->global_scale, &footprints->global_scale}};
    return smm_check_buffers(buffers, 3, 1);
}

static smm_status run(smm_pack_step step, const smm_gemm_desc *given, const smm_device *device,
                      const smm_pack_args *args, void *stream) {
    smm_gemm_desc desc;
    smm_operand_footprints footprints;
    smm_pack_args buffers;
    smm_device place;
    const smm_backend *backend = NULL;
    SMM_TRY(smm_gemm_resolve_plain_b(given, &desc, &footprints));
    SMM_TRY(check_packing(&desc));
    if (!has_aligned_rows(&desc.b)) {
        return smm_fail(SMM_ERROR_INVALID, "the rows of the plain b must each start on %d bytes", PACKED_ALIGNMENT);
    }
    SMM_TRY(smm_read_struct("args", args, SMM_FIRST_SIZE(smm_pack_args, global_scale), &buffers, sizeof buffers));
    if (step == SMM_UNPACK_PIECES && buffers.values_type != SMM_TYPE_NONE) {
        step = SMM_UNPACK_VALUES;
    }
    SMM_TRY(step == SMM_UNPACK_VALUES ? check_values(&desc, &footprints, &buffers)
                                      : check_buffers(step == SMM_UNPACK_PIECES, &desc, &footprints, &buffers));
    SMM_TRY(smm_device_resolve(device, &place, &backend));
    if (step == SMM_PACK_PIECES && smm_packed_layout_of(&desc).has_row_scales) {
        const smm_pack_job rows = job_of(SMM_PACK_ROW_SCALES, &desc, &buffers);
        SMM_TRY(backend->pack(&rows, &place, stream));
    }
    const smm_pack_job pieces = job_of(step, &desc, &buffers);
    return backend->pack(&pieces, &place, stream);
}

smm_status smm_pack(const smm_gemm_desc *desc, const smm_device *device, const smm_pack_args *args, void *stream) {
    return run(SMM_PACK_PIECES, desc, device, args, stream);
}

smm_status smm_unpack(const smm_gemm_desc *desc, const smm_device *device, const smm_pack_args *args, void *stream) {
    return run(SMM_UNPACK_PIECES, desc, device, args, stream);
}
