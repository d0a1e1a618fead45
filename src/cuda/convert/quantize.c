#include "cuda/convert/quantize.h"

#include "core/error.h"
#include "cuda/convert/job.h"
#include "cuda/convert/sweep.h"
#include "cuda/convert/sweep_choice.h"
#include "cuda/driver.h"

extern smm_cuda_image smm_image_convert_cast_bf16;
extern smm_cuda_image smm_image_convert_cast_f16;
extern smm_cuda_image smm_image_convert_columns_bf16;
extern smm_cuda_image smm_image_convert_columns_f16;
extern smm_cuda_image smm_image_convert_copy;
extern smm_cuda_image smm_image_convert_dequantize;
extern smm_cuda_image smm_image_convert_expand;
extern smm_cuda_image smm_image_convert_fp8_blocks_bf16;
extern smm_cuda_image smm_image_convert_fp8_blocks_f16;
extern smm_cuda_image smm_image_convert_items;
extern smm_cuda_image smm_image_convert_mx_bf16;
extern smm_cuda_image smm_image_convert_mx_f16;
extern smm_cuda_image smm_image_convert_nvfp4_bf16;
extern smm_cuda_image smm_image_convert_nvfp4_f16;
extern smm_cuda_image smm_image_convert_quantize_any;
extern smm_cuda_image smm_image_convert_widen;

enum {
    RESIDENT_THREADS = 768,  // On an SM, at the registers that the amax pass uses.
    // Blocks that come and go balance the SMs, so a grid may be this many times what is resident before blocks loop.
    MOST_WAVES = 32,
    MOST_MASKED_WAVES = 8,
};

// Gathers jobs into launches: neighbours share one if they have the same kernel and block size.
typedef struct job_queue {
    const smm_device *device;  // NULL to count launches without making them.
    void *stream;
    int32_t launches;
    smm_cuda_image *image;
    uint32_t threads;
    smm_convert_params params;
} job_queue;

static int64_t most_blocks(const job_queue *queue) {
    const smm_convert_job *job = &queue->params.jobs[0];
    if (job->conversion.sm_limit) {
        return job->conversion.sm_limit;
    }
    const int64_t resident = queue->device->processors * smm_max(1, RESIDENT_THREADS / queue->threads);
    if (job->routine == SMM_ROUTINE_AMAX) {
        return smm_max(resident, SMM_CONVERT_MAX_JOBS);  // Each block ends with atomics.
    }
    // A block that loops passes over a group's masked rows in one step.
    return resident * (job->conversion.grouping == SMM_GROUPING_MASKED ? MOST_MASKED_WAVES : MOST_WAVES);
}

static smm_status launch_jobs(job_queue *queue) {
    smm_convert_params *params = &queue->params;
    smm_convert_job *first = &params->jobs[0];
    smm_convert_job *second = &params->jobs[1];
    const int64_t second_tiles = params->count == 2 ? second->tiles : 0;
    const int64_t tiles = first->tiles + second_tiles;
    const uint32_t blocks = (uint32_t)smm_min(tiles, most_blocks(queue));
    second->blocks = (uint32_t)smm_min(smm_ceil_div(blocks * second_tiles, tiles), blocks - 1);
    second->first_block = first->blocks = blocks - second->blocks;
    const smm_cuda_launch launch = {
        .image = queue->image, .blocks = blocks, .threads = queue->threads, .params = params};
    return smm_cuda_run(queue->device, &launch, queue->stream);
}

static smm_status flush(job_queue *queue) {
    if (queue->params.count == 0) {
        return SMM_OK;
    }
    if (queue->device) {
        SMM_TRY(launch_jobs(queue));
    }
    queue->launches++;
    queue->params.count = 0;
    return SMM_OK;
}

static smm_cuda_image *quantizing_image(const smm_convert_job *job) {
    static smm_cuda_image *const images[][2] = {
        [SMM_QUANTIZE_ANY] = {&smm_image_convert_quantize_any, &smm_image_convert_quantize_any},
        [SMM_QUANTIZE_CAST] = {&smm_image_convert_cast_bf16, &smm_image_convert_cast_f16},
        [SMM_QUANTIZE_FP8_BLOCKS] = {&smm_image_convert_fp8_blocks_bf16, &smm_image_convert_fp8_blocks_f16},
        [SMM_QUANTIZE_FP8_COLUMNS] = {&smm_image_convert_columns_bf16, &smm_image_convert_columns_f16},
        [SMM_QUANTIZE_MX] = {&smm_image_convert_mx_bf16, &smm_image_convert_mx_f16},
        [SMM_QUANTIZE_NVFP4] = {&smm_image_convert_nvfp4_bf16, &smm_image_convert_nvfp4_f16},
    };
    return images[job->quantize_case][job->conversion.from.layout.type == SMM_TYPE_F16];
}

static smm_cuda_image *image_of(const smm_convert_job *job) {
    switch (job->routine) {
        case SMM_ROUTINE_COPY:
            return &smm_image_convert_copy;
        case SMM_ROUTINE_EXPAND:
            return &smm_image_convert_expand;
        case SMM_ROUTINE_DEQUANTIZE:
            return job->conversion.kind == SMM_CONVERSION_WIDEN ? &smm_image_convert_widen
                                                                : &smm_image_convert_dequantize;
        case SMM_ROUTINE_QUANTIZE:
        case SMM_ROUTINE_AMAX:
            return quantizing_image(job);
        default:
            return &smm_image_convert_items;
    }
}

// Kernels have code for these in the first place of a launch alone.
static bool must_lead(const smm_convert_job *job) {
    return job->routine == SMM_ROUTINE_EXPAND || job->routine == SMM_ROUTINE_DEQUANTIZE ||
           job->quantize_case > SMM_QUANTIZE_CAST;
}

static smm_status refuse_size(const smm_conversion *conversion) {
    return smm_fail(SMM_ERROR_UNSUPPORTED, "%d groups of %d x %d are too many for one GPU call; split them",
                    conversion->groups, conversion->rows, conversion->k);
}

// No job applies an activation, so what its sweep cannot take is refused.
static smm_status refuse_gated(const smm_conversion *conversion) {
    return smm_fail(SMM_ERROR_UNSUPPORTED,
                    "activation is set, so on a GPU the rows of quantized must be contiguous and aligned to %d bytes, "
                    "and %d groups of %d x %d must not be too many for one call",
                    (int)smm_type_bytes(conversion->to.layout.type, 16), conversion->groups, conversion->rows,
                    conversion->k);
}

static smm_status add_job(job_queue *queue, uint32_t threads, const smm_convert_job *job) {
    if (job->tiles == 0) {
        return SMM_OK;
    }
    if (job->tiles == UINT32_MAX) {
        return refuse_size(&job->conversion);
    }
    smm_convert_params *params = &queue->params;
    const bool pads_quantized =
        job->routine == SMM_ROUTINE_PAD_SCALES && params->count == 1 && params->jobs[0].routine == SMM_ROUTINE_QUANTIZE;
    const bool joins =
        params->count == 1 && image_of(job) == queue->image && threads == queue->threads && !must_lead(job);
    if ((!joins && !pads_quantized) || job->conversion.sm_limit == 1) {
        SMM_TRY(flush(queue));
        queue->image = image_of(job);
        queue->threads = threads;
    }
    params->jobs[params->count++] = *job;
    return SMM_OK;
}

static smm_status add_items(job_queue *queue, smm_routine routine, const smm_conversion *conversion, int64_t items) {
    if (items == 0) {
        return SMM_OK;
    }
    const uint32_t threads = queue->params.count ? queue->threads : smm_default_threads(conversion);
    smm_convert_job job;
    smm_plan_item_job(routine, conversion, items, threads, &job);
    return add_job(queue, threads, &job);
}

static smm_status add_chunks(job_queue *queue, smm_routine routine, const smm_conversion *conversion) {
    smm_convert_job job;
    const uint32_t threads = smm_plan_chunk_job(routine, conversion, &job);
    return add_job(queue, threads, &job);
}

static int64_t slot_count(const smm_conversion *conversion) {
    const bool has_slots =
        conversion->kind == SMM_CONVERSION_QUANTIZE && smm_choose_reduction(conversion) == SMM_REDUCTION_SLOTS;
    return has_slots ? smm_scale_count(conversion) : 0;
}

// A sweep that finds the scales needs none. They are still in the workspace, for a buffer that it cannot take.
static int64_t used_slots(const smm_conversion *conversion) {
    const int64_t slots = slot_count(conversion);
    return slots > 0 && smm_sweep_finds_row_scales(conversion) && smm_sweep_image(conversion) != NULL ? 0 : slots;
}

// Finds the global scales in place: each is first the slot of a block as large as its matrix, or as the whole batch.
static smm_status find_global_scales(job_queue *queue, const smm_conversion *conversion) {
    const bool per_group = conversion->to.layout.global_scale_per_group;
    const int64_t count = per_group ? conversion->groups : 1;
    smm_conversion whole = *conversion;
    whole.workspace = (uint32_t *)conversion->to.global_scale;
    whole.scaling.finite_only = true;
    whole.to.layout.scales.block_rows = INT32_MAX;
    whole.to.layout.scales.block_k = INT32_MAX;
    smm_convert_job job;
    const uint32_t threads = smm_plan_chunk_job(SMM_ROUTINE_AMAX, &whole, &job);
    job.slot_group_stride = per_group;
    SMM_TRY(add_items(queue, SMM_ROUTINE_CLEAR_SLOTS, &whole, count));
    SMM_TRY(flush(queue));
    SMM_TRY(add_job(queue, threads, &job));
    SMM_TRY(flush(queue));
    return add_items(queue, SMM_ROUTINE_GLOBAL_SCALES, &whole, count);
}

static smm_status pad_scales(job_queue *queue, const smm_conversion *conversion) {
    return add_items(queue, SMM_ROUTINE_PAD_SCALES, conversion, conversion->groups * smm_scale_padding(conversion));
}

static smm_status copy_scales(job_queue *queue, const smm_conversion *conversion) {
    if (smm_sweep_retiles(conversion)) {
        SMM_TRY(flush(queue));
        queue->launches++;
        return queue->device ? smm_queue_retiling(conversion, queue->device, queue->stream) : SMM_OK;
    }
    SMM_TRY(add_items(queue, SMM_ROUTINE_COPY_SCALES, conversion, smm_scale_count(conversion)));
    return pad_scales(queue, conversion);
}

static smm_status prepare_scales(job_queue *queue, const smm_conversion *conversion) {
    if (conversion->compute_global_scale) {
        SMM_TRY(find_global_scales(queue, conversion));
    }
    if (conversion->kind == SMM_CONVERSION_COPY && conversion->to.layout.scales.type != SMM_TYPE_NONE) {
        return copy_scales(queue, conversion);
    }
    return add_items(queue, SMM_ROUTINE_CLEAR_SLOTS, conversion, used_slots(conversion));
}

static smm_status gather_amax(job_queue *queue, const smm_conversion *conversion) {
    return used_slots(conversion) ? add_chunks(queue, SMM_ROUTINE_AMAX, conversion) : SMM_OK;
}

static smm_status convert_elements(job_queue *queue, const smm_conversion *conversion) {
    static const smm_routine routines[] = {[SMM_CONVERSION_QUANTIZE] = SMM_ROUTINE_QUANTIZE,
                                           [SMM_CONVERSION_DEQUANTIZE] = SMM_ROUTINE_DEQUANTIZE,
                                           [SMM_CONVERSION_COPY] = SMM_ROUTINE_COPY,
                                           [SMM_CONVERSION_EXPAND] = SMM_ROUTINE_EXPAND,
                                           [SMM_CONVERSION_WIDEN] = SMM_ROUTINE_DEQUANTIZE};
    if (conversion->kind == SMM_CONVERSION_FOLD) {
        return conversion->groups == 0 || conversion->rows == 0 ? SMM_OK : refuse_size(conversion);
    }
    if (conversion->is_gated) {
        return smm_scale_count(conversion) == 0 ? SMM_OK : refuse_gated(conversion);
    }
    if (conversion->kind == SMM_CONVERSION_QUANTIZE && smm_has_zero_points(conversion)) {
        return add_items(queue, SMM_ROUTINE_ZERO_POINTS, conversion, smm_scale_count(conversion));
    }
    const bool has_column_blocks =
        conversion->from.layout.scales.block_k == 1 || conversion->to.layout.scales.block_k == 1;
    if (has_column_blocks && conversion->kind != SMM_CONVERSION_COPY &&
        smm_choose_reduction(conversion) != SMM_REDUCTION_COLUMNS) {
        SMM_TRY(add_items(queue, SMM_ROUTINE_COLUMN_BLOCKS, conversion, smm_scale_count(conversion)));
    } else {
        SMM_TRY(add_chunks(queue, routines[conversion->kind], conversion));
    }
    return conversion->kind == SMM_CONVERSION_QUANTIZE ? pad_scales(queue, conversion) : SMM_OK;
}

static smm_status add_sweeps(job_queue *queue, const smm_conversion *const *conversions, int count) {
    SMM_TRY(flush(queue));
    queue->launches++;
    return queue->device ? smm_queue_sweeps(conversions, count, queue->device, queue->stream) : SMM_OK;
}

static smm_status convert_all_elements(job_queue *queue, const smm_conversion *const *conversions, int count) {
    const smm_conversion *with_elements[SMM_CONVERT_MAX_JOBS];
    int found = 0;
    for (int i = 0; i < count; i++) {
        if (conversions[i]->to.layout.type != SMM_TYPE_NONE) {
            with_elements[found++] = conversions[i];
        }
    }
    if (found == 2 && smm_sweeps_share_launch(with_elements[0], with_elements[1])) {
        return add_sweeps(queue, with_elements, found);
    }
    for (int i = 0; i < found; i++) {
        const bool is_swept = smm_sweep_image(with_elements[i]) != NULL;
        SMM_TRY(is_swept ? add_sweeps(queue, &with_elements[i], 1) : convert_elements(queue, with_elements[i]));
    }
    return flush(queue);
}

// A phase reads what the earlier ones wrote, so no launch spans two.
static smm_status run_phases(job_queue *queue, const smm_conversion *const *conversions, int count) {
    static smm_status (*const phases[])(job_queue *, const smm_conversion *) = {prepare_scales, gather_amax};
    for (size_t phase = 0; phase < sizeof phases / sizeof phases[0]; phase++) {
        for (int i = 0; i < count; i++) {
            SMM_TRY(phases[phase](queue, conversions[i]));
        }
        SMM_TRY(flush(queue));
    }
    return convert_all_elements(queue, conversions, count);
}

smm_status smm_cuda_queue_conversions(const smm_conversion *const *conversions, int count, const smm_device *device,
                                      void *stream) {
    job_queue queue = {.device = device, .stream = stream};
    return run_phases(&queue, conversions, count);
}

int32_t smm_cuda_count_launches(const smm_conversion *const *conversions, int count) {
    job_queue queue = {0};
    (void)run_phases(&queue, conversions, count);  // A run reports the same failure.
    return queue.launches;
}

size_t smm_cuda_convert_workspace(const smm_conversion *conversion) {
    return (size_t)slot_count(conversion) * sizeof(uint32_t);
}

smm_status smm_cuda_convert(const smm_conversion *conversion, const smm_device *device, void *stream) {
    bool pushed = false;
    SMM_TRY(smm_cuda_enter(device, &pushed));
    const smm_status status = smm_cuda_queue_conversions(&conversion, 1, device, stream);
    smm_cuda_leave(pushed);
    return status;
}
