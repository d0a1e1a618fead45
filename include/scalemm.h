// scalemm: scaled, low-precision matrix products.
//
//     D = output_scale * activation(alpha * (A scaled) * (B scaled)^T + bias + C)
//
// Describe a product once (smm_gemm_desc), plan it for a device (smm_plan_create), then run the plan on any buffers
// that fit the description (smm_gemm). No function aborts; each failure returns a status and leaves its reason in
// smm_last_error().
//
// Stability
//   - Enum values are explicit, appended and never reused.
//   - A struct whose first field is `size` grows only at its end. Set `size` to its sizeof and zero every field you do
//     not use: zero is always the default. The library reads and writes no more than `size` bytes, so a program built
//     with an earlier header runs unchanged. Structs without `size` never change.
//
// Strides count elements, not bytes, and are never negative. An operand, matrix or set of scales whose three strides
// are all zero is packed. Otherwise each is taken as written, and a zero would repeat one row or column, which is far
// more often a slip than a wish. It is refused unless the descriptor sets `zero_strides_repeat`. These zeros need no
// such leave: that of an axis of one element; `group_stride`, which shares one matrix among the groups; and the
// `row_stride` of scales or of C whose other stride is 1.
#ifndef SCALEMM_H
#define SCALEMM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SMM_VERSION_MAJOR 0
#define SMM_VERSION_MINOR 1
#define SMM_VERSION_PATCH 0

#define SMM_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors ----

typedef enum smm_status {
    SMM_OK = 0,
    SMM_ERROR_INVALID = 1,      ///< The request breaks a rule of this header.
    SMM_ERROR_UNSUPPORTED = 2,  ///< The request is valid, but this build, device or forced kernel cannot do it.
    SMM_ERROR_DEVICE = 3,       ///< The CUDA driver is missing or too old, or reported a failure.
    SMM_ERROR_MEMORY = 4,       ///< Host memory ran out.
} smm_status;

/// The reason for this thread's latest failure, or "". Valid until the thread's next call into the library.
SMM_API const char *smm_last_error(void);

/// The version of the loaded library, as "major.minor.patch".
SMM_API const char *smm_version(void);

// ---- Devices ----

typedef enum smm_device_kind {
    SMM_DEVICE_CPU = 0,
    SMM_DEVICE_CUDA = 1,
} smm_device_kind;

/// All that planning knows about a device. Fill it with smm_device_query(), or by hand to plan for an absent card.
typedef struct smm_device {
    size_t size;
    smm_device_kind kind;
    int32_t index;                ///< CUDA device ordinal.
    int32_t capability;           ///< 10 * major + minor of the compute capability; 0 for the CPU.
    int32_t processors;           ///< SMs, or CPU threads.
    int64_t shared_memory_bytes;  ///< The most that one block may use.
    int64_t l2_bytes;
    int64_t memory_bytes;
    int64_t memory_bytes_per_s;  ///< Peak rate of device memory; 0 if unknown.
    char name[96];
} smm_device;

/// Counts the devices of a kind. Where CUDA is unusable, `*count` is 0 and the status and error text say why.
SMM_API smm_status smm_device_count(smm_device_kind kind, int32_t *count);

/// Describes a device; set `device->size` first. Cheap after the first call for that device.
/// @return SMM_ERROR_UNSUPPORTED for a card that no kernel runs on (`device` is still filled) or a CPU-only build.
SMM_API smm_status smm_device_query(smm_device_kind kind, int32_t index, smm_device *device);

// ---- Operands ----

typedef enum smm_type {
    SMM_TYPE_NONE = 0,
    SMM_TYPE_F32 = 1,
    SMM_TYPE_F16 = 2,
    SMM_TYPE_BF16 = 3,
    SMM_TYPE_E4M3 = 4,  ///< Largest 448; no infinity.
    SMM_TYPE_E5M2 = 5,  ///< Largest 57344.
    SMM_TYPE_E2M1 = 6,  ///< Two to a byte along K, the even element in the low nibble.
    SMM_TYPE_E8M0 = 7,  ///< 2^(byte - 127); 255 is NaN. For scales only.
    SMM_TYPE_I8 = 8,    ///< -128 to 127, in two's complement.
    SMM_TYPE_I4 = 9,    ///< Codes 0 to 15 stand for -8 to 7. They lie as E2M1's do.
} smm_type;

/// Where the scale of row block r and K block c lies. CT is the count of K blocks over 4, rounded up.
typedef enum smm_scale_layout {
    SMM_SCALES_STRIDED = 0,      ///< r * row_stride + c * k_stride
    SMM_SCALES_TILED_128X4 = 1,  ///< ((r/128)*CT + c/4)*512 + (r%32)*16 + (r%128/32)*4 + c%4
    SMM_SCALES_TILED_8X4 = 2,    ///< ((r/8)*CT + c/4)*32 + (r%8)*4 + c%4
    /// For A under SMM_GROUPING_OFFSETS: as 128x4, but group g's first row is at r = (offsets[g] + 127*g)/128*128.
    SMM_SCALES_TILED_128X4_PER_GROUP = 3,
} smm_scale_layout;

/// Multipliers of an operand's elements, one for each block of `block_rows` x `block_k`. Edge blocks may be partial.
///
/// Packed scales run through K blocks, then row blocks, then groups. Tiled layouts hold one-byte scales with
/// `block_rows` 1, and use `group_stride` alone (zero: each group padded to whole tiles, one after another).
typedef struct smm_scales {
    smm_type type;  ///< NONE, F32, F16, BF16, E4M3 or E8M0.
    smm_scale_layout layout;
    int64_t block_rows;  ///< 0: all rows.
    int64_t block_k;     ///< 0: all of K; otherwise a multiple of 16.
    int64_t row_stride;
    int64_t k_stride;
    int64_t group_stride;
} smm_scales;

typedef enum smm_row_order {
    SMM_ROWS_IN_ORDER = 0,
    /// TensorRT-LLM's order: row s, and its scales, are stored as row (s/32)*32 + (s%4)*8 + (s%32)/4.
    /// For B only, with a multiple of 32 rows.
    SMM_ROWS_SHUFFLED = 1,
} smm_row_order;

/// A second level of scale: one f32 on the device for the whole operand, or for each group.
typedef enum smm_global_scale {
    SMM_GLOBAL_SCALE_NONE = 0,
    SMM_GLOBAL_SCALE_MULTIPLIES = 1,  ///< real = element * scale * global
    SMM_GLOBAL_SCALE_DIVIDES = 2,     ///< real = element * scale / global
} smm_global_scale;

/// How quantising finds a block's scale. `largest` is the element type's largest finite value, but 7.5 for I4.
typedef enum smm_scale_rule {
    SMM_SCALE_GIVEN = 0,  ///< Scales are read, not written (1 if there are none).
    SMM_SCALE_AMAX = 1,   ///< amax / largest, rounded to the scale type; e8m0 rounds up.
    SMM_SCALE_POW2 = 2,   ///< The same, raised to a power of two.
    /// The OCP MX rule, which may clip: 2^(floor(log2 amax) - floor(log2 largest)).
    SMM_SCALE_MX_FLOOR = 3,
    /// As MX_FLOOR, but doubled if amax's significand is 1.75 or more, as in compressed-tensors.
    SMM_SCALE_MX_ROUNDED = 4,
    /// As in FlashInfer's quantize_fp8: POW2 with log2 rounded to f32, and elements x / (scale + 1e-8). F32 scales.
    SMM_SCALE_POW2_EPSILON = 5,
    /// As in torchao's training: with r = largest / amax, the scale is 1 / r and elements are x * r. F32 scales.
    SMM_SCALE_RECIPROCAL = 6,
    /// As POW2_EPSILON, with the result of each step rounded to the type of the real values if that is F16 or BF16.
    SMM_SCALE_POW2_EPSILON_ROUNDED = 7,
} smm_scale_rule;

/// A (m x k) or B (n x k). Packed, it has K fastest. E2M1 and I4 need `k_stride` 1 and even other strides.
typedef struct smm_operand {
    smm_type type;  ///< F16, BF16, E4M3, E5M2, E2M1, I8 or I4; with a `cast_type`, F32, F16 or BF16.
    smm_row_order row_order;
    int64_t row_stride;
    int64_t k_stride;
    int64_t group_stride;
    /// A power of two that divides the data's address, in bytes; 0 promises 16. Below 16 the plan may add a copy.
    int32_t alignment;
    /// The same promise for the scales' address; 0 promises 4.
    int32_t scales_alignment;
    smm_scales scales;
    smm_global_scale global_scale;
    bool global_scale_per_group;
    /// A type of 8 or 4 bits quantises the data inside the call, exactly as smm_quantize() would, with the blocks of
    /// `scales`. Unless `cast_rule` is SMM_SCALE_GIVEN the scales live in the workspace, and the caller passes none.
    smm_type cast_type;
    smm_scale_rule cast_rule;  ///< GIVEN, AMAX or POW2.
} smm_operand;

/// An unscaled matrix. Packed, it has its columns fastest.
typedef struct smm_matrix {
    smm_type type;
    int64_t row_stride;
    int64_t column_stride;
    int64_t group_stride;
} smm_matrix;

/// Values spread over the product before any gating halves it. Strides are always taken as written, so that zeros
/// give one value for all; a bias has `column_stride` 1. Rows are counted as in D.
typedef struct smm_broadcast {
    smm_type type;  ///< NONE (absent), F32, F16 or BF16.
    int64_t row_stride;
    int64_t column_stride;
    int64_t group_stride;
} smm_broadcast;

// ---- The product ----

/// How the product splits into groups, and what the int32 array `counts` holds.
///
/// Rows of no group are neither computed nor written. On the CPU, counts that break a rule are an error. On a GPU they
/// are never read by the host, and are made safe as stated here.
typedef enum smm_grouping {
    SMM_GROUPING_DENSE = 0,
    /// A, B, C and D each have a group axis.
    SMM_GROUPING_BATCHED = 1,
    /// A, C and D have m rows in all; B has a group axis. Group g owns rows counts[g] to counts[g+1].
    /// Each offset is clamped to 0..m and raised to the largest one before it.
    SMM_GROUPING_OFFSETS = 2,
    /// As OFFSETS, but counts[g] is the end of group g, which starts at the previous end rounded up to
    /// `group_alignment`. Ends are made safe as offsets are; a group that ends before its start is empty.
    SMM_GROUPING_ALIGNED_ENDS = 3,
    /// As BATCHED, but only the first counts[g] of group g's m rows exist. Counts are clamped to 0..m.
    SMM_GROUPING_MASKED = 4,
    /// As OFFSETS, but counts[row] is that row's group, or -1 for none. Any other index outside the groups is as -1.
    SMM_GROUPING_ROW_INDEX = 5,
    /// C and D have a group axis. A and B have k columns in all, of which group g takes the next counts[g], a multiple
    /// of `group_alignment`. Each size is clamped to 0..k and rounded down to that multiple; groups are cut short at k.
    SMM_GROUPING_K_SIZES = 6,
    /// As K_SIZES, but each operand's data is its groups' packed (rows x counts[g]) matrices, end to end, and its
    /// strides must be zero. Scales are laid out as for K_SIZES.
    SMM_GROUPING_K_PACKED = 7,
} smm_grouping;

typedef enum smm_activation {
    SMM_ACTIVATION_NONE = 0,
    SMM_ACTIVATION_RELU = 1,
    SMM_ACTIVATION_GELU = 2,  ///< The erf form.
    SMM_ACTIVATION_GELU_TANH = 3,
    SMM_ACTIVATION_SILU = 4,
    /// Gated, so D has n/2 columns: silu(x[j]) * x[j + n/2].
    SMM_ACTIVATION_SWIGLU = 5,
    /// Gated, as in gpt-oss: with g = min(x[2j], 7) and u = clamp(x[2j+1], -7, 7), g * sigmoid(1.702 g) * (u + 1).
    SMM_ACTIVATION_SWIGLU_OSS = 6,
    SMM_ACTIVATION_RELU2 = 7,       ///< The square of ReLU.
    SMM_ACTIVATION_GEGLU = 8,       ///< Gated as SWIGLU is, by the erf form of GELU.
    SMM_ACTIVATION_GEGLU_TANH = 9,  ///< The same, by the tanh form.
} smm_activation;

typedef struct smm_gemm_desc {
    size_t size;
    int64_t m;  ///< m, n, k and groups are each below 2^31.
    int64_t n;
    int64_t k;
    int64_t groups;  ///< 0 or 1 when dense; otherwise the count, where 0 leaves nothing to compute.
    smm_grouping grouping;
    int32_t group_alignment;  ///< For ALIGNED_ENDS and the K groupings; 0 means 128.

    smm_operand a;
    smm_operand b;
    smm_broadcast alpha;
    smm_broadcast bias;
    smm_matrix c;  ///< m x n: NONE (absent), F32, F16 or BF16.
    smm_matrix d;  ///< F32, F16, BF16, E4M3 or E5M2. Rounded once, to nearest even; FP8 saturates.
    smm_activation activation;
    bool has_output_scale;

    /// A row gets the same bits whatever other rows come with it. A cast of A may then find no scale over several rows.
    bool batch_invariant;
    bool b_is_constant;  ///< No earlier work on the stream writes B or its scales, so they may be read early.
    /// With OFFSETS: write zeros to the rows before the first group and past the last.
    /// With ALIGNED_ENDS: write zeros from each group's end up to the next multiple of `group_alignment`.
    /// With ROW_INDEX: the same after each run of a group's rows, as far as the rows have no group.
    bool zero_unused_rows;
    int32_t sm_limit;       ///< The most SMs, or CPU threads, to use; 0 for all. Clamped to the device.
    int64_t expected_rows;  ///< Typical rows in a group, a hint for speed alone; 0 if unknown.
    /// Forces a kernel: a name from smm_kernel_query(), or the start of several to choose among those. Launch settings
    /// may follow a colon, as smm_plan_describe() prints them. NULL chooses freely. Read only during planning.
    const char *kernel;

    /// With a type, the result is quantised as it leaves: D and these scales get the bytes that smm_quantize() would
    /// make of the same product with an f32 D. `block_k` counts columns of D, after any gate. D must be E4M3 or E5M2,
    /// and the scales F32 and strided, with blocks of 1 x 128. Rows that are zeroed get the scale of a block of zeros.
    smm_scales d_scales;
    smm_scale_rule d_rule;  ///< AMAX or POW2, with `d_scales`.
    /// The cast of A also finds A's global scale, as under smm_quantize_desc's `compute_global_scale`. It lives in the
    /// workspace, and the caller passes none.
    bool a_computes_global_scale;
    bool zero_strides_repeat;  ///< Inputs may have any stride zero. See the top of this file.
    /// If positive, a gated activation first lowers each gate to at most this, and clamps its partner to this either
    /// side of zero, as in DeepSeek-V4. It replaces the 7 of SMM_ACTIVATION_SWIGLU_OSS.
    float gate_limit;
    /// NONE (absent), or I8 for an integer B, whose values are then (element - zero point) * scale. It has a row for
    /// each of B's, and a column for each block of scales. B's rows must be in order, with strided scales for each.
    smm_matrix b_zero_points;
    /// 0, or the `packing` from smm_pack_query() if `b.data` is a buffer that smm_pack() wrote. B keeps its types,
    /// blocks and global scale here. Its strides, and the arguments for its scales and zero points, are not used.
    uint32_t b_packing;
} smm_gemm_desc;

/// The buffers of a quantised or plain operand.
typedef struct smm_operand_args {
    const void *data;
    const void *scales;
    const float *global_scale;
} smm_operand_args;

/// Buffers on the plan's device. Those that the descriptor leaves out, or that have no elements, may be NULL.
typedef struct smm_gemm_args {
    size_t size;
    smm_operand_args a;
    smm_operand_args b;
    const int32_t *counts;
    const void *alpha;
    const void *bias;
    const void *c;  ///< May be D itself, with the same type and strides.
    const float *output_scale;
    void *d;
    void *workspace;  ///< Aligned to 16 bytes. Its contents on entry do not matter.
    size_t workspace_bytes;
    void *d_scales;
    const void *b_zero_points;
} smm_gemm_args;

typedef struct smm_plan smm_plan;

/// What a plan needs and does. Each `_bytes` field is the span that the buffer of that name must have.
typedef struct smm_plan_info {
    size_t size;
    const char *kernel;  ///< The main kernel's name; a static string.
    int32_t launches;    ///< GPU kernels that a run queues, pre-passes included; 0 on the CPU.
    size_t workspace_bytes;
    size_t a_bytes;
    size_t a_scales_bytes;
    size_t b_bytes;
    size_t b_scales_bytes;
    size_t d_bytes;
    size_t d_scales_bytes;
    size_t b_zero_points_bytes;
} smm_plan_info;

/// Checks a descriptor without planning it.
SMM_API smm_status smm_gemm_validate(const smm_gemm_desc *desc);

/// Validates `desc` and chooses its kernels. A pure function of its arguments: it touches no GPU and compiles nothing.
/// @param device  NULL for the CPU.
/// @param plan    Receives the plan, to be freed with smm_plan_destroy(); NULL on failure.
SMM_API smm_status smm_plan_create(const smm_gemm_desc *desc, const smm_device *device, smm_plan **plan);

/// Frees a plan, even while work queued with it is still running. NULL is allowed.
SMM_API void smm_plan_destroy(smm_plan *plan);

/// The bytes of workspace that smm_gemm() needs with this plan; often 0.
SMM_API size_t smm_plan_workspace_bytes(const smm_plan *plan);

/// Fills `info`; set `info->size` first.
SMM_API smm_status smm_plan_query(const smm_plan *plan, smm_plan_info *info);

/// Writes the plan's steps as text, one to a line, in the manner of snprintf, and returns the full length.
SMM_API size_t smm_plan_describe(const smm_plan *plan, char *text, size_t capacity);

/// Runs a plan. Sums are kept in f32, and the same call always gives the same bits.
///
/// On a GPU the work is queued on `stream`: keep the buffers alive until it has run. The call never allocates device
/// memory or synchronises, and can be captured in a CUDA graph. Threads may share a plan, but not a workspace.
///
/// @param args    D, its scales and the workspace must not overlap an input or each other.
/// @param stream  NULL for a CPU plan. Otherwise a CUDA stream of the plan's device, or NULL for the default stream
///                of the current context (a green one too) if that is on the device, or else of its primary context.
/// @return SMM_ERROR_INVALID for a missing, misaligned or overlapping buffer, or bad counts on the CPU (D is
///         untouched); SMM_ERROR_DEVICE if a launch failed.
SMM_API smm_status smm_gemm(const smm_plan *plan, const smm_gemm_args *args, void *stream);

// ---- Packed weights ----
//
// A 4-bit B can be rearranged once, into the order in which a card's tensor cores want it. One layout serves every m
// and every grouping of rows. It is private to a build and a kind of card: never store it.
//
// These calls take the descriptor of a product with the plain B, and read only its n, k, groups, grouping, B and zero
// points. smm_pack_query() also suits the layout to A's types and to the activation. A product that has others is
// still right, but its plan unpacks B first.

typedef struct smm_pack_info {
    size_t size;
    uint32_t packing;     ///< For `b_packing`. It is 0 where B is best left plain.
    size_t packed_bytes;  ///< About those of the plain B, were n a multiple of 64. Groups take equal parts.
} smm_pack_info;

/// Chooses a layout for the device that will multiply; set `info->size` first. It touches no GPU.
SMM_API smm_status smm_pack_query(const smm_gemm_desc *desc, const smm_device *device, smm_pack_info *info);

typedef struct smm_pack_args {
    size_t size;
    void *data;  ///< With the next two, the plain B: read by smm_pack(), and written by smm_unpack().
    void *scales;
    void *zero_points;
    void *packed;  ///< Aligned to 16 bytes.
    /// For smm_pack() alone: an int32 on the device, which the caller has zeroed. It becomes 1 if the layout cannot
    /// hold some value exactly, as with a NaN scale. Then discard `packed`, and keep B plain.
    int32_t *changed;
    /// For smm_unpack() alone: NONE, or F16 or BF16 to dequantise in the same pass. `data` then gets each group's n x k
    /// values with no gaps, as smm_dequantize() gives them. Scales and zero points are not written.
    smm_type values_type;
    const float *global_scale;  ///< For those values, if B has one.
} smm_pack_args;

/// Packs B as `desc->b_packing` says, on the device that holds the buffers: a GPU, under the contract of smm_gemm(), or
/// NULL for the CPU. Set `b_is_constant` in later products only once this has finished.
SMM_API smm_status smm_pack(const smm_gemm_desc *desc, const smm_device *device, const smm_pack_args *args,
                            void *stream);

/// The inverse. It gives the bytes that were packed, but for an E4M3 scale that was zero or negative, whose block has
/// the same values in other bytes. The padding of tiled scales is not written.
SMM_API smm_status smm_unpack(const smm_gemm_desc *desc, const smm_device *device, const smm_pack_args *args,
                              void *stream);

// ---- A mixture-of-experts layer ----

#define SMM_MOE_MAX_EXPERTS 1024
#define SMM_MOE_MAX_TOP_K 32
#define SMM_MOE_MAX_TOKENS (1 << 20)

/// D[t] = the sum over j of weights[t, j] * down_e(activation(gate_up_e(A[t]))), with e = expert_map[ids[t, j]].
///
/// Each product is an ordinary descriptor, read only during planning. Its `m` counts the tokens, its `groups` the
/// experts held here, and its `grouping` is zero. B and the bias have a group axis. It has no alpha, C, output scale or
/// scales of D. `batch_invariant` in any of them holds for the whole layer. A scale of A that is given, and does not
/// belong to tokens that are already quantised, is one f32 for all rows.
typedef struct smm_moe_desc {
    size_t size;
    /// A is the tokens, with `k_stride` 1: F16 or BF16, F32 with a cast, or already quantised. D is zero.
    const smm_gemm_desc *gate_up;
    /// NULL, unless gate and up cannot share their scales. Then `gate_up` has the gate's rows alone, but still names
    /// the gated activation, and this has none. Its A and D are zero.
    const smm_gemm_desc *up;
    /// A's type and cast say how hidden values are held; its strides are zero. D is the result: m x n in F32, F16 or
    /// BF16, with `column_stride` 1. Each expert's row is rounded to A's type, and the sum runs in f32 in order of j.
    const smm_gemm_desc *down;
    int32_t top_k;
    int32_t mapped_experts;  ///< The length of `expert_map`; 0 if ids name the experts held here directly.
    bool ids_are_64_bit;
    bool weights_on_input;  ///< Weighs the rows of A, not those of the result.
    smm_type weights_type;  ///< F32, F16 or BF16; NONE means F32.
    /// The most tokens to work on at once, which caps the workspace. 0 chooses as many as fit in about 1 GiB.
    int64_t slice_tokens;
} smm_moe_desc;

typedef struct smm_moe_args {
    size_t size;
    /// The tokens, weights, biases, given scales of A, and D. Their counts and workspaces are not used.
    const smm_gemm_args *gate_up;
    const smm_gemm_args *up;
    const smm_gemm_args *down;
    /// m x top_k, packed, in int32 or int64. An id or a map entry that names no expert here adds nothing, whatever its
    /// weight or its token holds.
    const void *ids;
    const void *weights;  ///< m x top_k, packed.
    const int32_t *expert_map;
    void *workspace;  ///< Aligned to 16 bytes. Its contents on entry do not matter.
    size_t workspace_bytes;
} smm_moe_args;

/// As smm_plan_create(), for smm_moe(). The plan is queried, described and destroyed like any other. Its `kernel` and
/// the spans of A and B are those of the first product.
SMM_API smm_status smm_moe_plan_create(const smm_moe_desc *desc, const smm_device *device, smm_plan **plan);

/// A size of workspace that serves this layer with any count of tokens up to the descriptor's.
SMM_API smm_status smm_moe_workspace_bound(const smm_moe_desc *desc, const smm_device *device, size_t *bytes);

/// Runs a layer's plan, under the contract of smm_gemm(). Every row of D is written, with zeros for a token that has no
/// expert here.
SMM_API smm_status smm_moe(const smm_plan *plan, const smm_moe_args *args, void *stream);

// ---- The kernel table ----

typedef struct smm_kernel_info {
    size_t size;
    const char *name;  ///< A static string.
    smm_device_kind device_kind;
    int32_t tile_m;  ///< The part of the product that one step covers.
    int32_t tile_n;
    int32_t tile_k;
    /// Short runs of products are summed with fewer bits than f32 has, as Hopper's FP8 tensor cores do it.
    bool sums_in_fp8_tensor_cores;
} smm_kernel_info;

/// The number of GEMM kernels in this build, for all devices.
SMM_API int32_t smm_kernel_count(void);

/// Describes kernel `index`; set `info->size` first.
SMM_API smm_status smm_kernel_query(int32_t index, smm_kernel_info *info);

// ---- Quantising ----
//
// These calls need no plan. On a GPU they queue their work on `stream` as smm_gemm() does: they never allocate device
// memory or synchronise, can be captured in a CUDA graph, and give the same bits as on the CPU. `device` is NULL for
// the CPU. Buffers need only be aligned to their elements, so the operand's `alignment` fields are not used; its
// `cast_` fields must be zero. No output may overlap another buffer.

/// A matrix of real values, or a batch of them, and its quantised form.
///
/// Quantising works in f32. A block's scale follows `rule`, and is then multiplied by a global scale that DIVIDES or
/// divided by one that MULTIPLIES, before it is rounded to its type. Each element becomes x * (1 / scale), rounded to
/// nearest even and saturated. An f32 or bf16 scale is never below 2^-126, nor an f16 one below 2^-24. NaN and infinity
/// count towards amax only where `block_rows` is 1, so they never spoil another row. There neither reads back finite.
typedef struct smm_quantize_desc {
    size_t size;
    int64_t rows;  ///< rows, k and groups are each below 2^31.
    int64_t k;
    int64_t groups;  ///< 0 or 1 when dense.
    /// DENSE, BATCHED or MASKED. Rows past a count are not read, and their elements and scales are not written.
    smm_grouping grouping;
    smm_matrix real;  ///< rows x k: F32, F16, BF16, E4M3 or E5M2.
    /// E4M3, E5M2, E2M1, I8 or I4. Here `scales.block_k` may also be 1 for FP8, and any operand may be shuffled. The
    /// padding of tiled scales is written as zeros, and so is the spare half of a 4-bit row's last byte.
    smm_operand quantized;
    smm_scale_rule rule;
    float amax_floor;  ///< amax is raised to at least this; DeepGEMM and FlashInfer use 1e-4.
    /// Writes the global scale instead of reading it, such that the largest block gets the largest E4M3 scale:
    /// 448 * largest / amax if it DIVIDES, amax / (448 * largest) if it MULTIPLIES, and 1 if all is zero.
    bool compute_global_scale;
    int32_t sm_limit;          ///< The most SMs, or CPU threads, to use; 0 for all.
    bool zero_strides_repeat;  ///< As in smm_gemm_desc.
    /// As smm_gemm_desc's `b_zero_points`, with no global scale. Under SMM_SCALE_AMAX the type's whole range then spans
    /// a block's values and zero, and an element is its rounded quotient plus the zero point. SMM_SCALE_GIVEN reads
    /// them.
    smm_matrix zero_points;
    /// NONE, or SWIGLU for smm_quantize() alone. Then `real` is rows x 2k, in F16 or BF16, and what is quantised is
    /// silu(x[j]) * x[j + k], rounded to that type. A GPU's exponential is not the CPU's, so a rare value rounds the
    /// other way. The result is NVFP4 or MXFP8 (E4M3) under SMM_SCALE_AMAX, with whole blocks, rows in order and no
    /// `compute_global_scale`. On a GPU its rows must be contiguous, and aligned to the bytes of 16 elements.
    smm_activation activation;
} smm_quantize_desc;

/// Each `_bytes` field is the span that the buffer of that name must have.
typedef struct smm_quantize_info {
    size_t size;
    size_t workspace_bytes;  ///< For smm_quantize() alone; 0 on the CPU and for the usual small blocks.
    size_t real_bytes;
    size_t data_bytes;
    size_t scales_bytes;
    size_t zero_points_bytes;
} smm_quantize_info;

/// Checks a descriptor and fills `info`; set `info->size` first. It touches no GPU.
SMM_API smm_status smm_quantize_query(const smm_quantize_desc *desc, const smm_device *device, smm_quantize_info *info);

typedef struct smm_quantize_args {
    size_t size;
    const void *real;
    const int32_t *counts;  ///< With MASKED: the rows of each group, as for smm_gemm().
    void *data;
    void *scales;         ///< Only read under SMM_SCALE_GIVEN.
    float *global_scale;  ///< Only read unless `compute_global_scale` is set.
    void *workspace;      ///< Aligned to 16 bytes. Its contents on entry do not matter.
    size_t workspace_bytes;
    void *zero_points;
} smm_quantize_args;

/// Turns real values into elements and scales.
/// @return SMM_ERROR_INVALID for a bad descriptor, or a missing, misaligned or overlapping buffer (nothing is written);
///         SMM_ERROR_DEVICE if a launch failed.
SMM_API smm_status smm_quantize(const smm_quantize_desc *desc, const smm_device *device, const smm_quantize_args *args,
                                void *stream);

typedef struct smm_dequantize_args {
    size_t size;
    smm_operand_args quantized;
    const int32_t *counts;
    void *real;
    const void *zero_points;
} smm_dequantize_args;

/// Writes (element - zero point) * (scale, times or over the global scale), in f32, rounded to the type of `real`. It
/// takes smm_quantize()'s descriptor, has no use for the fields that say how scales are found, and fails alike.
SMM_API smm_status smm_dequantize(const smm_quantize_desc *desc, const smm_device *device,
                                  const smm_dequantize_args *args, void *stream);

/// Two layouts of one operand, or of a batch. They must agree in their types and blocks, and may differ in strides,
/// row order and scale layout. With `type` NONE only scales are copied; with `scales.type` NONE, only elements.
/// Zero points take a call of their own, as elements of I8.
typedef struct smm_repack_desc {
    size_t size;
    int64_t rows;
    int64_t k;
    int64_t groups;  ///< The size of the batch; 0 means 1.
    smm_operand from;
    smm_operand to;
    int32_t sm_limit;
    int32_t padding;           ///< Never read: version 0.1's struct ended in these bytes.
    bool zero_strides_repeat;  ///< As in smm_gemm_desc.
} smm_repack_desc;

typedef struct smm_repack_args {
    size_t size;
    const void *from_data;
    const void *from_scales;
    void *to_data;
    void *to_scales;
} smm_repack_args;

/// Copies elements and scales from one layout to another, bit for bit, and writes the padding of tiled scales as zeros.
/// It fails as smm_quantize() does.
SMM_API smm_status smm_repack(const smm_repack_desc *desc, const smm_device *device, const smm_repack_args *args,
                              void *stream);

#ifdef __cplusplus
}
#endif

#endif
