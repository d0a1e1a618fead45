#include "core/footprint.h"

#include <inttypes.h>

#include "core/error.h"

smm_footprint smm_footprint_of_array(int64_t count, int32_t item_bytes) {
    return (smm_footprint){.axes = {{count, 1}, {1, 0}, {1, 0}},
                           .item_bytes = item_bytes,
                           .alignment = item_bytes,
                           .bytes = (size_t)count * (size_t)item_bytes};
}

smm_status smm_footprint_measure(const char *owner, const char *field, smm_footprint *footprint) {
    const smm_axis *axes = footprint->axes;
    footprint->bytes = 0;
    if (axes[0].count == 0 || axes[1].count == 0 || axes[2].count == 0) {
        return SMM_OK;
    }
    int64_t items = 1;
    for (int i = 0; i < SMM_AXES; i++) {
        int64_t reach = 0;
        if (__builtin_mul_overflow(axes[i].count - 1, axes[i].stride, &reach) || reach >= SMM_SPAN_LIMIT - items) {
            return smm_fail(SMM_ERROR_INVALID,
                            "%s%s has an axis of %" PRId64 " with stride %" PRId64
                            ", so its size overflows; it must span fewer than 2^58 elements",
                            owner, field, axes[i].count, axes[i].stride);
        }
        items += reach;
    }
    footprint->bytes = (size_t)items * (size_t)footprint->item_bytes;
    return SMM_OK;
}

bool smm_footprint_is_nested(const smm_footprint *footprint) {
    const smm_axis *axes = footprint->axes;
    for (int outer = 0; outer < SMM_AXES && footprint->bytes; outer++) {
        int64_t inner_reach = 0;
        for (int inner = 0; inner < SMM_AXES; inner++) {
            if (inner != outer && axes[inner].stride <= axes[outer].stride) {
                inner_reach += (axes[inner].count - 1) * axes[inner].stride;
            }
        }
        if (axes[outer].count > 1 && axes[outer].stride <= inner_reach) {
            return false;
        }
    }
    return true;
}

// Modulo `period`, a buffer's bytes lie in one window that starts at its address. This is the window's width.
static uint64_t window_bytes(const smm_footprint *footprint, uint64_t period) {
    uint64_t width = (uint64_t)footprint->item_bytes;
    for (int i = 0; i < SMM_AXES; i++) {
        const uint64_t stride = (uint64_t)footprint->axes[i].stride * (uint64_t)footprint->item_bytes;
        width += (uint64_t)(footprint->axes[i].count - 1) * (stride % period);
    }
    return width;
}

// Tries each stride of `first` as a period in which the two buffers keep to separate windows.
static bool interleaves(const smm_buffer *first, const smm_buffer *second) {
    for (int i = 0; i < SMM_AXES; i++) {
        const uint64_t period = (uint64_t)first->footprint->axes[i].stride * (uint64_t)first->footprint->item_bytes;
        if (period == 0) {
            continue;
        }
        const uint64_t gap =
            ((uintptr_t)second->address % period + period - (uintptr_t)first->address % period) % period;
        if (window_bytes(first->footprint, period) <= gap && gap + window_bytes(second->footprint, period) <= period) {
            return true;
        }
    }
    return false;
}

static bool overlap(const smm_buffer *output, const smm_buffer *other) {
    const uintptr_t distance = (uintptr_t)other->address - (uintptr_t)output->address;
    const bool spans_meet = distance < output->footprint->bytes || -distance < other->footprint->bytes;
    return spans_meet && !interleaves(output, other) && !interleaves(other, output);
}

smm_status smm_check_buffers(const smm_buffer *buffers, int count, int outputs) {
    for (int i = 0; i < count; i++) {
        const smm_buffer *buffer = &buffers[i];
        const smm_footprint *footprint = buffer->footprint;
        if (footprint->bytes == 0) {
            continue;
        }
        if (!buffer->address) {
            return smm_fail(SMM_ERROR_INVALID, "%s is NULL but must point to %zu bytes", buffer->name,
                            footprint->bytes);
        }
        if ((uintptr_t)buffer->address & (uintptr_t)(footprint->alignment - 1)) {
            return smm_fail(SMM_ERROR_INVALID, "%s is at %p but must be aligned to %d bytes", buffer->name,
                            buffer->address, footprint->alignment);
        }
        for (int j = 0; j < i && j < outputs; j++) {
            const smm_buffer *output = &buffers[j];
            if (output->footprint->bytes && overlap(output, buffer)) {
                return smm_fail(SMM_ERROR_INVALID, "%s (%zu bytes at %p) must not overlap %s (%zu bytes at %p)",
                                output->name, output->footprint->bytes, output->address, buffer->name, footprint->bytes,
                                buffer->address);
            }
        }
    }
    return SMM_OK;
}
