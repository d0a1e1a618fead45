#include "case.h"

#include <inttypes.h>
#include <stdlib.h>

#include "messages.h"
#include "moe.h"
#include "numbers.h"
#include "refcheck.h"

typedef struct contest {
    const options *given;
    contestant entries[MAX_CONTESTANTS];  ///< scalemm is the first.
    int count;
    sources *values;
    reference *expected;
} contest;

/// Chooses the device, and says which it is whenever it changes.
static const place *choose_place(const options *given) {
    static const place *announced;
    const place *where = given->device == DEVICE_CPU ? NULL : gpu_place();
    char reason[512] = "";
    if (!where && given->device == DEVICE_CUDA) {
        set_failure("--device is cuda, but no GPU is usable: %s", failure());
        return NULL;
    }
    if (!where && given->device == DEVICE_AUTO) {
        append(reason, sizeof reason, "; no GPU is usable: %s", failure());
    }
    where = where ? where : cpu_place();
    if (where && where != announced) {
        say("INFO", "Running on the %s (%s)%s", is_gpu(where) ? "GPU" : "CPU", where->device.name, reason);
        announced = where;
    }
    return where;
}

static void announce(const options *given, const problem *task) {
    char groups[64] = "";
    if (task->grouping != SMM_GROUPING_DENSE) {
        append(groups, sizeof groups, ", %s %" PRId64, task->grouping == SMM_GROUPING_BATCHED ? "batch" : "groups",
               task->groups);
    }
    say("INFO", "%s: m %" PRId64 ", n %" PRId64 ", k %" PRId64 "%s", routine_names[given->routine], task->m, task->n,
        task->k, groups);
    note_idle_flags(given);
    if (given->generate_repro_command) {
        say("INFO", "To reproduce this test case, run: %s", repro_command(given));
    }
    if (given->verbose > 1) {
        say("VVERBOSE", "A is %s, B is %s and the result is %s: %.0f operations on %.0f bytes",
            type_name(task->a.format.type), type_name(task->b.format.type), type_name(task->out_type),
            problem_flops(task), problem_bytes(task));
    }
}

static void say_skipped(const char *name) {
    say("INFO", "Skipping back end %s: %s", name, failure());
}

/// Plans each back end that was asked for. Only scalemm's refusal is a failure.
static bool enter(contest *all, const place *where, const problem *task) {
    int64_t wanted = all->given->backends | BIT(BACKEND_SCALEMM);
    if (wanted & BIT(BACKEND_CUBLASLT)) {
        wanted = (wanted & ~BIT(BACKEND_CUBLASLT)) | BIT(BACKEND_CUBLAS);
    }
    for (int id = BACKEND_SCALEMM; backend_names[id]; id++) {
        if (!(wanted & BIT(id))) {
            continue;
        }
        contestant entry = {
            .id = id, .backend = find_backend(id), .label = backend_names[id], .where = where, .task = *task};
        if (entry.backend && entry.backend->plan(&entry, all->given)) {
            entry.layout = lay_out_inputs(&entry.task);
            entry.copies = copies_for_timing(entry.where, entry.layout.bytes - entry.layout.unread_bytes);
            all->entries[all->count++] = entry;
            continue;
        }
        if (entry.backend) {
            entry.backend->destroy(&entry);
        }
        if (id == BACKEND_SCALEMM) {
            return false;
        }
        say_skipped(backend_names[id]);
    }
    return true;
}

size_t output_bytes(const problem *task) {
    int64_t elements = task->top_k ? task->m * task->k : task->groups * task->m * task->n;
    return (size_t)round_up((int64_t)type_bytes(task->out_type, elements), BUFFER_ALIGNMENT);
}

size_t contestant_bytes(const contestant *self) {
    return (size_t)self->copies * self->layout.bytes + output_bytes(&self->task) + self->workspace_bytes;
}

bool fits_in_memory(const place *where, double bytes) {
    double available = where->free_bytes();
    return bytes <= available || FAIL("the problem needs %.1f GiB of %s memory, but %.1f GiB is free", bytes / 0x1p30,
                                      is_gpu(where) ? "GPU" : "host", available / 0x1p30);
}

bool may_be_timed(const options *given, const outcome *out) {
    return !out->mismatched || given->allow_output_mismatch ||
           FAIL("a result is wrong, and was not timed; --allow_output_mismatch times it anyway");
}

static bool check_memory(const contest *all, const place *where) {
    double held = 0;
    double scratch = 0;
    for (const contestant *each = all->entries; each < all->entries + all->count; each++) {
        if (each->where == where) {
            held += (double)contestant_bytes(each) + (double)timing_bytes(each);
            scratch = (double)each->layout.scratch_bytes > scratch ? (double)each->layout.scratch_bytes : scratch;
        }
    }
    return fits_in_memory(where, held + scratch);
}

static bool make_buffers(contestant *self, const sources *values) {
    const place *where = self->where;
    size_t input_bytes = (size_t)self->copies * self->layout.bytes;
    if (!where->allocate(contestant_bytes(self), &self->inputs)) {
        return false;
    }
    self->values = values;
    self->output = self->inputs + input_bytes;
    self->workspace = self->workspace_bytes ? self->output + output_bytes(&self->task) : NULL;
    // All ones is NaN in every output type, so an element that is never written fails the check.
    return make_inputs(where, &self->task, values, self->inputs) &&
           repeat_bytes(where, self->inputs, self->layout.bytes, input_bytes) &&
           where->fill(self->output, 0xFF, output_bytes(&self->task));
}

static bool prepare(contest *all) {
    for (int i = 0; i < all->count; i++) {
        if (!check_memory(all, all->entries[i].where)) {
            return false;
        }
    }
    all->values = malloc(sizeof *all->values);
    if (!all->values) {
        return FAIL("out of host memory");
    }
    draw_sources(&all->entries[0].task, all->values);
    for (int i = 0; i < all->count; i++) {
        if (!make_buffers(&all->entries[i], all->values)) {
            return false;
        }
    }
    return !all->given->refcheck || make_reference(&all->entries[0], &all->expected);
}

/// Makes a contestant's first call, checks it if asked, and decides whether it is to be timed.
static bool qualify(const contest *all, contestant *self, outcome *out, bool *qualified) {
    bool matches = true;
    // The last copy, so that the check also vouches for the copying.
    bool queued = self->backend->run(self, self->inputs + (size_t)(self->copies - 1) * self->layout.bytes);
    if (!queued && self->backend->is_peer) {
        say_skipped(self->label);
        return true;
    }
    if (!queued || !self->where->finish() || (all->expected && !check_output(all->expected, self, &matches))) {
        return FAIL("%s: %s", self->label, failure());
    }
    out->mismatched = out->mismatched || !matches;
    *qualified = matches || all->given->allow_output_mismatch;
    return true;
}

static bool compete(contest *all, output_file *results, outcome *out) {
    contestant *field[MAX_CONTESTANTS];
    timing times[MAX_CONTESTANTS];
    int count = 0;
    for (int i = 0; i < all->count; i++) {
        bool qualified = false;
        if (!qualify(all, &all->entries[i], out, &qualified)) {
            return false;
        }
        if (qualified) {
            field[count++] = &all->entries[i];
        }
    }
    bool good = race(field, count, all->given, times);
    for (int i = 0; good && i < count; i++) {
        out->median_ms[field[i]->id] = times[i].median_ms;
        good = report(results, all->given, &out->task, field[i]->label, times[i]);
    }
    return good && may_be_timed(all->given, out);
}

bool run_case(const options *given, output_file *results, outcome *out) {
    *out = (outcome){0};
    if (!describe_problem(given, &out->task)) {
        return false;
    }
    out->where = choose_place(given);
    if (!out->where) {
        return false;
    }
    announce(given, &out->task);
    if (out->task.top_k) {
        return run_moe(given, results, out);
    }
    contest all = {.given = given};
    bool good = enter(&all, out->where, &out->task) && prepare(&all) && compete(&all, results, out);
    for (contestant *each = all.entries; each < all.entries + all.count; each++) {
        each->where->release(each->inputs);
        each->backend->destroy(each);
    }
    free_reference(all.expected);
    free(all.values);
    return good;
}

void say_case_failed(const char *name) {
    say("ERROR", "Error running test: %.1000s", name);
    say("ERROR", "Error: %s", failure());
}
