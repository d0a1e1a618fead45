// Packed weights: choosing a layout, packing, unpacking and dequantising.
#include "operand.h"
#include "plans.h"

typedef enum ffi_pack_step {
    FFI_PACK_CHOOSE = 0,   ///< Returns the layout's code, or 0 if the weight is best left plain.
    FFI_PACK_MEASURE = 1,  ///< Returns the bytes that it takes.
    FFI_PACK_PACK = 2,
    FFI_PACK_UNPACK = 3,
} ffi_pack_step;

typedef struct pack_form {
    ffi_operand_form x;       ///< Only its cast counts.
    ffi_operand_form weight;  ///< The plain one.
    int64_t step;
    int64_t grouped;
    int64_t activation;
    int64_t packing;
    int64_t capability;  ///< Non-zero: choose for a card of this capability, wherever the tensors are.
} pack_form;

enum { PACKED = 1, DATA, SCALES, ZERO_POINTS, CHANGED };

typedef struct pack_tensors {
    ffi_operand plain;
    ffi_tensor zero_points;
    ffi_tensor packed;
    ffi_tensor changed;
} pack_tensors;

static int read_tensors(const pack_form *form, ffi_args args, pack_tensors *t) {
    const TVMFFIAny none = {0};
    FFI_TRY(ffi_read_operand(&form->weight, ffi_arg(args, DATA), ffi_arg(args, SCALES), &none, &t->plain));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, ZERO_POINTS), "weight.zero_points", &t->zero_points));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, PACKED), "the packed weight", &t->packed));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, CHANGED), "changed", &t->changed));
    FFI_TRY(ffi_require(&t->plain.data));
    const ffi_tensor *others[] = {&t->plain.scales, &t->zero_points, &t->packed, &t->changed};
    for (size_t i = 0; i < FFI_COUNT(others); i++) {
        FFI_TRY(ffi_check_device(others[i], &t->plain.data));
    }
    return 0;
}

static int describe(const pack_form *form, const pack_tensors *t, smm_gemm_desc *desc) {
    *desc = (smm_gemm_desc){.size = sizeof *desc,
                            .zero_strides_repeat = true,
                            .grouping = form->grouped ? SMM_GROUPING_OFFSETS : SMM_GROUPING_DENSE,
                            .a.type = SMM_TYPE_BF16,
                            .activation = (smm_activation)form->activation,
                            .b_packing = (uint32_t)form->packing};
    ffi_describe_cast(&form->x, &desc->a);
    ffi_matrix b;
    FFI_TRY(ffi_describe_data(&form->weight, &t->plain.data, form->grouped != 0, &desc->b, &b));
    FFI_TRY(ffi_describe_scales(&form->weight, &t->plain, &b, form->grouped != 0, &desc->b));
    FFI_TRY(ffi_check_tiled_scales(&t->plain, &desc->b, ffi_tiled_bytes(&desc->b.scales, &b)));
    desc->n = b.rows.size;
    desc->k = b.columns.size;
    desc->groups = b.groups.size;
    return ffi_describe_zero_points(&t->zero_points, &desc->b, desc->groups, desc->n, desc->k, &desc->b_zero_points);
}

static int query(const pack_form *form, const smm_gemm_desc *desc, smm_device device, TVMFFIAny *result) {
    if (form->capability != 0) {
        device.kind = SMM_DEVICE_CUDA;
        device.capability = (int32_t)form->capability;
    }
    smm_pack_info info = {.size = sizeof info};
    FFI_TRY(ffi_check(smm_pack_query(desc, &device, &info)));
    *result = ffi_int(form->step == FFI_PACK_CHOOSE ? info.packing : (int64_t)info.packed_bytes);
    return 0;
}

static int call_pack(void *bound, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
    const pack_form *form = bound;
    pack_tensors t;
    smm_gemm_desc desc;
    smm_device device;
    FFI_TRY(read_tensors(form, (ffi_args){values, count}, &t));
    FFI_TRY(describe(form, &t, &desc));
    FFI_TRY(ffi_query_device(t.plain.data.device, &device));
    if (form->step < FFI_PACK_PACK) {
        return query(form, &desc, device, result);
    }
    FFI_TRY(ffi_check_packed(&t.packed, &desc));
    const smm_pack_args buffers = {.size = sizeof buffers,
                                   .data = t.plain.data.data,
                                   .scales = t.plain.scales.data,
                                   .zero_points = t.zero_points.data,
                                   .packed = t.packed.data,
                                   .changed = (int32_t *)t.changed.data};
    void *stream = ffi_current_stream(t.packed.device);
    return ffi_check((form->step == FFI_PACK_PACK ? smm_pack : smm_unpack)(&desc, &device, &buffers, stream));
}

/// bind_pack(name, value, ...) -> function(workspace, packed, data, scales, zero_points, changed)
static int bind_pack(ffi_args args, TVMFFIAny *result) {
    static const ffi_field fields[] = {
        FFI_STRUCT_FIELD(pack_form, x, FFI_OPERAND_FIELDS),
        FFI_STRUCT_FIELD(pack_form, weight, FFI_OPERAND_FIELDS),
        FFI_NUMBER_FIELD(pack_form, step),
        FFI_NUMBER_FIELD(pack_form, grouped),
        FFI_NUMBER_FIELD(pack_form, activation),
        FFI_NUMBER_FIELD(pack_form, packing),
        FFI_NUMBER_FIELD(pack_form, capability),
        {0},
    };
    return ffi_bind(args, fields, sizeof(pack_form), call_pack, result);
}
FFI_EXPORT(bind_pack)

typedef struct values_form {
    ffi_operand_form weight;
    int64_t grouped;
} values_form;

static int call_values(void *bound, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
    (void)result;
    static const ffi_types halves = {.allowed = FFI_TYPE_BIT(SMM_TYPE_F16) | FFI_TYPE_BIT(SMM_TYPE_BF16)};
    const values_form *form = bound;
    const ffi_args args = {values, count};
    const TVMFFIAny none = {0};
    ffi_operand weight;
    ffi_tensor out;
    FFI_TRY(ffi_read_tensor(ffi_arg(args, 1), "out", &out));
    FFI_TRY(ffi_read_operand(&form->weight, ffi_arg(args, 2), &none, ffi_arg(args, 3), &weight));
    FFI_TRY(ffi_require(&out));
    FFI_TRY(ffi_check_device(&weight.data, &out));
    FFI_TRY(ffi_check_device(&weight.global_scale, &out));

    smm_gemm_desc desc = {.size = sizeof desc, .grouping = form->grouped ? SMM_GROUPING_OFFSETS : SMM_GROUPING_DENSE};
    ffi_matrix b;
    FFI_TRY(ffi_describe_data(&form->weight, &weight.data, form->grouped != 0, &desc.b, &b));
    desc.n = b.rows.size;
    desc.k = b.columns.size;
    desc.groups = b.groups.size;
    FFI_TRY(ffi_describe_weight(&form->weight, &weight, &weight.scales, &b, form->grouped != 0, &desc));
    FFI_TRY(ffi_check_buffer(&out, (size_t)(2 * desc.groups * desc.n * desc.k), "the weight's values"));
    smm_pack_args buffers = {.size = sizeof buffers,
                             .data = out.data,
                             .packed = weight.data.data,
                             .global_scale = (const float *)weight.global_scale.data};
    smm_device device;
    FFI_TRY(ffi_read_type(&out, &halves, &buffers.values_type));
    FFI_TRY(ffi_query_device(out.device, &device));
    return ffi_check(smm_unpack(&desc, &device, &buffers, ffi_current_stream(out.device)));
}

/// bind_packed_values(name, value, ...) -> function(workspace, out, packed, global_scale)
static int bind_packed_values(ffi_args args, TVMFFIAny *result) {
    static const ffi_field fields[] = {
        FFI_STRUCT_FIELD(values_form, weight, FFI_OPERAND_FIELDS),
        FFI_NUMBER_FIELD(values_form, grouped),
        {0},
    };
    return ffi_bind(args, fields, sizeof(values_form), call_values, result);
}
FFI_EXPORT(bind_packed_values)
