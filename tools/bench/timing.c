#include "timing.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "messages.h"
#include "numbers.h"

#define MAX_COPIES 192
#define LEAST_CALLS 4
/// Before each sample, so that the card does not throttle and the power cap favours nobody.
#define REST_NS 10000000

typedef struct runner {
    contestant *self;
    int64_t calls;
    void *graph;
    char *flush;
    double *samples;
} runner;

/// The traffic that leaves nothing older in L2.
static size_t cold_bytes(const place *where) {
    size_t least = (size_t)200 << 20;
    size_t caches = 3 * (size_t)where->device.l2_bytes;
    return caches > least ? caches : least;
}

int64_t copies_for_timing(const place *where, size_t input_bytes) {
    int64_t copies = is_gpu(where) ? divide_up((int64_t)cold_bytes(where), (int64_t)input_bytes) : 1;
    return copies < MAX_COPIES ? copies : MAX_COPIES;
}

size_t timing_bytes(const contestant *self) {
    // Tiny inputs would need too many copies. Another buffer is written before each pass instead.
    size_t read_bytes = self->layout.bytes - self->layout.unread_bytes;
    bool too_few = is_gpu(self->where) && (size_t)self->copies * read_bytes < cold_bytes(self->where);
    return too_few ? cold_bytes(self->where) : 0;
}

static bool launch_calls(void *context) {
    runner *lane = context;
    contestant *self = lane->self;
    for (int64_t call = 0; call < lane->calls; call++) {
        if (!self->backend->run(self, self->inputs + (size_t)(call % self->copies) * self->layout.bytes)) {
            return false;
        }
    }
    return true;
}

static bool run_pass(void *context) {
    runner *lane = context;
    return lane->graph ? lane->self->where->replay(lane->graph) : launch_calls(lane);
}

static bool prepare(runner *lane, const options *given) {
    contestant *self = lane->self;
    const place *where = self->where;
    // Whole rounds of the copies, so that one pass does not start on the copy where the last one ended.
    lane->calls = is_gpu(where) ? round_up(LEAST_CALLS, self->copies) : 1;
    lane->samples = calloc((size_t)given->num_iters, sizeof *lane->samples);
    bool good = (lane->samples || FAIL("out of host memory")) &&
                (!timing_bytes(self) || where->allocate(timing_bytes(self), &lane->flush)) &&
                (!is_gpu(where) || given->no_cuda_graph || where->capture(launch_calls, lane, &lane->graph));
    for (int64_t i = 0; good && i < given->dry_run_iters; i++) {
        good = run_pass(lane);
    }
    if (good && given->verbose > 1) {
        say("VVERBOSE", "%s: a sample is %" PRId64 " calls over %" PRId64 " copies of %zu bytes, with %zu of workspace",
            self->label, lane->calls, self->copies, self->layout.bytes, self->workspace_bytes);
    }
    return good && where->finish();
}

static bool take_sample(runner *lane, double *milliseconds) {
    const place *where = lane->self->where;
    if (is_gpu(where)) {
        nanosleep(&(struct timespec){.tv_nsec = REST_NS}, NULL);
        // This pass is still running while the timed one is queued, which hides the launch.
        if (!run_pass(lane) || (lane->flush && !where->fill(lane->flush, 0, timing_bytes(lane->self)))) {
            return false;
        }
    }
    bool good = where->time(run_pass, lane, milliseconds);
    *milliseconds /= (double)lane->calls;
    return good;
}

static int ascending(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, ascending);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

static timing summarize(double *samples, size_t count) {
    double mean = 0;
    double variance = 0;
    for (size_t i = 0; i < count; i++) {
        mean += samples[i] / (double)count;
    }
    for (size_t i = 0; i < count; i++) {
        variance += (samples[i] - mean) * (samples[i] - mean) / (double)count;
    }
    return (timing){median(samples, count), sqrt(variance)};
}

static bool blame(const runner *lane) {
    return FAIL("%s: %s", lane->self->label, failure());
}

bool race(contestant *const *field, int count, const options *given, timing *times) {
    runner lanes[MAX_CONTESTANTS] = {0};
    bool good = true;
    for (int i = 0; i < count; i++) {
        lanes[i].self = field[i];
        good = good && (prepare(&lanes[i], given) || blame(&lanes[i]));
    }
    for (int64_t round = 0; good && round < given->num_iters; round++) {
        for (int i = 0; good && i < count; i++) {
            good = take_sample(&lanes[i], &lanes[i].samples[round]) || blame(&lanes[i]);
        }
    }
    for (int i = 0; i < count; i++) {
        if (good) {
            times[i] = summarize(lanes[i].samples, (size_t)given->num_iters);
        }
        if (lanes[i].graph) {
            field[i]->where->release_graph(lanes[i].graph);
        }
        field[i]->where->release(lanes[i].flush);
        free(lanes[i].samples);
    }
    return good;
}
