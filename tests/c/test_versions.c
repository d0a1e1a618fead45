// Programs built with another version's header. The numbers are those of version 0.1 on a 64-bit machine.
#include "support.h"

// The last field of each struct, and some on the way to it.
#define AT(type, field, offset) _Static_assert(offsetof(type, field) == (offset), #type "." #field " has moved")
AT(smm_device, capability, 16);
AT(smm_device, memory_bytes_per_s, 48);
AT(smm_device, name, 56);
AT(smm_gemm_desc, group_alignment, 44);
AT(smm_gemm_desc, b, 152);
AT(smm_gemm_desc, d, 352);
AT(smm_gemm_desc, activation, 384);
AT(smm_gemm_desc, zero_unused_rows, 391);
AT(smm_gemm_desc, kernel, 408);
AT(smm_gemm_args, d, 96);
AT(smm_gemm_args, workspace_bytes, 112);
AT(smm_plan_info, launches, 16);
AT(smm_plan_info, d_bytes, 64);
AT(smm_kernel_info, tile_k, 28);
AT(smm_quantize_desc, quantized, 72);
AT(smm_quantize_desc, amax_floor, 180);
AT(smm_quantize_desc, sm_limit, 188);
AT(smm_quantize_info, scales_bytes, 32);
AT(smm_quantize_args, workspace_bytes, 56);
AT(smm_dequantize_args, real, 40);
AT(smm_repack_desc, to, 136);
AT(smm_repack_desc, sm_limit, 240);
AT(smm_repack_args, to_scales, 32);
_Static_assert(sizeof(smm_scales) == 48 && sizeof(smm_operand) == 104 && sizeof(smm_matrix) == 32 &&
                   sizeof(smm_broadcast) == 32 && sizeof(smm_operand_args) == 24,
               "a struct without a size has changed");

enum {
    DEVICE = 152,
    GEMM_DESC = 416,
    GEMM_ARGS = 120,
    PLAN_INFO = 72,
    KERNEL_INFO = 32,
    QUANTIZE_DESC = 192,
    QUANTIZE_INFO = 40,
    QUANTIZE_ARGS = 64,
    DEQUANTIZE_ARGS = 48,
    REPACK_DESC = 248,
    REPACK_ARGS = 40,
};

// What was added starts past the old end, whose padding may hold anything.
AT(smm_gemm_desc, d_scales, GEMM_DESC);
AT(smm_gemm_args, d_scales, GEMM_ARGS);
AT(smm_plan_info, d_scales_bytes, PLAN_INFO);
AT(smm_kernel_info, sums_in_fp8_tensor_cores, KERNEL_INFO);
AT(smm_quantize_desc, zero_strides_repeat, QUANTIZE_DESC);
AT(smm_repack_desc, zero_strides_repeat, REPACK_DESC);

enum { ROOM = 1024, FOREIGN = 0xA5, MOST_STRUCTS = 8 };

static _Alignas(16) unsigned char memory[MOST_STRUCTS][ROOM];
static size_t structs;

// The first `size` bytes of a struct, followed by what is not the library's to read or write.
static void *shortened(const void *full, size_t size) {
    unsigned char *copy = memory[structs++ % MOST_STRUCTS];
    memset(copy, FOREIGN, ROOM);
    memcpy(copy, full, size);
    memcpy(copy, &size, sizeof size);
    return copy;
}

static void assert_ends_at(const void *filled, size_t size) {
    assert_memory_equal(filled, &size, sizeof size);
    for (size_t i = size; i < ROOM; i++) {
        assert_int_equal(((const unsigned char *)filled)[i], FOREIGN);
    }
}

TEST(a_product_of_the_first_version_runs) {
    smm_device *device = shortened(&(smm_device){0}, DEVICE);
    assert_ok(smm_device_query(SMM_DEVICE_CPU, 0, device));
    assert_ends_at(device, DEVICE);

    const smm_gemm_desc desc = plain_product(1, 1, 2);
    smm_plan *plan = NULL;
    assert_ok(smm_plan_create(shortened(&desc, GEMM_DESC), device, &plan));
    smm_plan_info *info = shortened(&(smm_plan_info){0}, PLAN_INFO);
    assert_ok(smm_plan_query(plan, info));
    assert_int_equal(info->d_bytes, sizeof(float));
    assert_ends_at(info, PLAN_INFO);

    _Alignas(16) const uint8_t one_and_two[] = {0x38, 0x40};
    float d = 0;
    const smm_gemm_args args = {.a.data = one_and_two, .b.data = one_and_two, .d = &d};
    assert_ok(smm_gemm(plan, shortened(&args, GEMM_ARGS), NULL));
    assert_true(d == 5);
    smm_plan_destroy(plan);

    smm_kernel_info *kernel = shortened(&(smm_kernel_info){0}, KERNEL_INFO);
    assert_ok(smm_kernel_query(0, kernel));
    assert_true(kernel->tile_k > 0);
    assert_ends_at(kernel, KERNEL_INFO);
}

TEST(conversions_of_the_first_version_run) {
    smm_quantize_desc desc = {.rows = 1, .k = 2, .real.type = SMM_TYPE_F32, .quantized.type = SMM_TYPE_E4M3};
    smm_quantize_info *info = shortened(&(smm_quantize_info){0}, QUANTIZE_INFO);
    assert_ok(smm_quantize_query(shortened(&desc, QUANTIZE_DESC), NULL, info));
    assert_int_equal(info->data_bytes, 2);
    assert_ends_at(info, QUANTIZE_INFO);

    const float real[] = {1, -3};
    uint8_t data[2] = {0};
    uint8_t copy[2] = {0};
    float restored[2] = {0};
    const smm_quantize_args args = {.real = real, .data = data};
    assert_ok(smm_quantize(shortened(&desc, QUANTIZE_DESC), NULL, shortened(&args, QUANTIZE_ARGS), NULL));
    smm_repack_desc repack = {.rows = 1, .k = 2, .from = desc.quantized, .to = desc.quantized, .padding = -1};
    const smm_repack_args buffers = {.from_data = data, .to_data = copy};
    assert_ok(smm_repack(shortened(&repack, REPACK_DESC), NULL, shortened(&buffers, REPACK_ARGS), NULL));
    const smm_dequantize_args back = {.quantized.data = copy, .real = restored};
    assert_ok(smm_dequantize(shortened(&desc, QUANTIZE_DESC), NULL, shortened(&back, DEQUANTIZE_ARGS), NULL));
    assert_true(restored[0] == real[0] && restored[1] == real[1]);

    // The bytes past the end are not taken for `zero_strides_repeat`.
    desc.real.row_stride = repack.from.row_stride = 2;
    assert_invalid(smm_quantize_query(shortened(&desc, QUANTIZE_DESC), NULL, info), "column_stride is 0");
    assert_invalid(smm_repack(shortened(&repack, REPACK_DESC), NULL, shortened(&buffers, REPACK_ARGS), NULL),
                   "k_stride is 0");
}

TEST(a_size_that_no_version_had_is_refused) {
    smm_gemm_desc desc = plain_product(1, 1, 1);
    desc.size = 0;
    assert_invalid(smm_gemm_validate(&desc), "desc.size is 0");
    desc.size = GEMM_DESC - sizeof(size_t);
    assert_invalid(smm_gemm_validate(&desc), "desc.size is");
    assert_invalid(smm_kernel_query(0, &(smm_kernel_info){.size = KERNEL_INFO - 1}), "info.size is");
    assert_invalid(smm_gemm_validate(NULL), "desc is NULL");
}

TEST(a_later_header_works_until_it_sets_a_new_field) {
    struct {
        smm_gemm_desc known;
        int64_t added;
    } later = {plain_product(1, 1, 1), 0};
    later.known.size = sizeof later;
    assert_ok(smm_gemm_validate(&later.known));
    later.added = 1;
    assert_status(smm_gemm_validate(&later.known), SMM_ERROR_UNSUPPORTED, "upgrade");
}
