#include "plans.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/extra/c_env_api.h>

// Ranking kernels costs more than launching one, so each thread keeps its plans in a small set-associative table.
enum { SET_BITS = 7, SETS = 1 << SET_BITS, WAYS = 4, KERNEL_CAPACITY = 256 };

typedef struct plan_key {
    size_t bytes;  ///< Those that are in use.
    int64_t device;
    int64_t processors;
    union {
        smm_gemm_desc product;
        ffi_layer layer;
    };
} plan_key;

typedef struct plan_entry {
    plan_key *key;  ///< Only as long as it needs to be.
    smm_plan *plan;
    smm_plan_info info;
} plan_entry;

typedef struct plan_table {
    uint64_t hashes[SETS][WAYS];
    plan_entry entries[SETS][WAYS];
    uint8_t oldest[SETS];
} plan_table;

typedef struct thread_state {
    int32_t sm_limit;
    bool batch_invariant;
    bool dry_run;
    char kernel[KERNEL_CAPACITY];
    TVMFFIAny observer;
    plan_table *table;
} thread_state;

static _Thread_local thread_state state;
static pthread_key_t table_owner;
static pthread_once_t table_owner_once = PTHREAD_ONCE_INIT;

static void clear_table(plan_table *table) {
    for (int set = 0; table != NULL && set < SETS; set++) {
        for (int way = 0; way < WAYS; way++) {
            smm_plan_destroy(table->entries[set][way].plan);
            free(table->entries[set][way].key);
            table->entries[set][way] = (plan_entry){0};
        }
    }
}

static void destroy_table(void *table) {
    clear_table(table);
    free(table);
}

static void create_table_owner(void) {
    (void)pthread_key_create(&table_owner, destroy_table);
}

static int create_table(void) {
    state.table = calloc(1, sizeof *state.table);
    if (state.table == NULL) {
        ffi_raise("MemoryError", "no memory for this thread's plans");
        return -1;
    }
    (void)pthread_once(&table_owner_once, create_table_owner);
    (void)pthread_setspecific(table_owner, state.table);
    return 0;
}

static uint64_t hash_key(const plan_key *key) {
    uint64_t hash = 0;
    for (size_t offset = 0; offset < key->bytes; offset += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, (const char *)key + offset, sizeof word);
        hash = (hash + word) * UINT64_C(0x9E3779B97F4A7C15);
    }
    return hash;
}

static bool same_key(const plan_key *a, const plan_key *b) {
    return a->bytes == b->bytes && memcmp((const char *)a, (const char *)b, a->bytes) == 0;
}

static smm_moe_desc linked(const ffi_layer *layer) {
    smm_moe_desc desc = layer->desc;
    desc.gate_up = &layer->gate_up;
    desc.up = layer->up.size != 0 ? &layer->up : NULL;
    desc.down = &layer->down;
    return desc;
}

static smm_status create_plan(const plan_key *key, const smm_device *device, smm_plan **plan) {
    if (key->bytes < sizeof *key) {
        return smm_plan_create(&key->product, device, plan);
    }
    const smm_moe_desc desc = linked(&key->layer);
    return smm_moe_plan_create(&desc, device, plan);
}

static int find_entry(plan_table *table, const plan_key *key, const smm_device *device, const plan_entry **found) {
    const uint64_t hash = hash_key(key);
    const size_t set = hash >> (64 - SET_BITS);
    for (int way = 0; way < WAYS; way++) {
        *found = &table->entries[set][way];
        if (table->hashes[set][way] == hash && (*found)->plan != NULL && same_key((*found)->key, key)) {
            return 0;
        }
    }
    smm_plan *plan = NULL;
    FFI_TRY(ffi_check(create_plan(key, device, &plan)));
    plan_key *kept = malloc(key->bytes);
    if (kept == NULL) {
        smm_plan_destroy(plan);
        ffi_raise("MemoryError", "no memory for this thread's plans");
        return -1;
    }
    const int way = table->oldest[set]++ % WAYS;
    plan_entry *entry = &table->entries[set][way];
    smm_plan_destroy(entry->plan);
    table->hashes[set][way] = hash;
    free(entry->key);
    entry->key = memcpy(kept, key, key->bytes);
    entry->plan = plan;
    entry->info.size = sizeof entry->info;
    *found = entry;
    return ffi_check(smm_plan_query(plan, &entry->info));
}

int ffi_query_device(DLDevice where, smm_device *device) {
    device->size = sizeof *device;
    return ffi_check(
        smm_device_query(where.device_type == kDLCPU ? SMM_DEVICE_CPU : SMM_DEVICE_CUDA, where.device_id, device));
}

int32_t ffi_sm_limit(void) {
    return state.sm_limit;
}

bool ffi_is_batch_invariant(void) {
    return state.batch_invariant;
}

void *ffi_current_stream(DLDevice where) {
    return where.device_type == kDLCPU ? NULL : TVMFFIEnvGetStream(where.device_type, where.device_id);
}

static void apply_options(smm_gemm_desc *desc) {
    const thread_state *thread = &state;
    if (thread->sm_limit > 0 && (desc->sm_limit == 0 || thread->sm_limit < desc->sm_limit)) {
        desc->sm_limit = thread->sm_limit;
    }
    desc->kernel = thread->kernel[0] != '\0' ? thread->kernel : NULL;
}

static void apply_options_to_layer(ffi_layer *layer) {
    apply_options(&layer->gate_up);
    apply_options(&layer->up);
    apply_options(&layer->down);
}

static int find_plan(const void *desc, size_t size, DLDevice where, ffi_plan *plan) {
    const thread_state *thread = &state;
    smm_device device;
    FFI_TRY(ffi_query_device(where, &device));
    plan_key key;
    key.bytes = offsetof(plan_key, layer) + size;
    memcpy(&key.layer, desc, size);
    key.device = where.device_type == kDLCPU ? -1 : where.device_id;
    key.processors = device.processors;
    if (thread->table == NULL) {
        FFI_TRY(create_table());
    }
    const plan_entry *entry = NULL;
    FFI_TRY(find_entry(thread->table, &key, &device, &entry));
    *plan = (ffi_plan){entry->plan, entry->info, thread->dry_run};
    return 0;
}

int ffi_find_plan(smm_gemm_desc *desc, DLDevice where, ffi_plan *plan) {
    apply_options(desc);
    return find_plan(desc, sizeof *desc, where, plan);
}

int ffi_find_layer_plan(ffi_layer *layer, DLDevice where, ffi_plan *plan) {
    apply_options_to_layer(layer);
    return find_plan(layer, sizeof *layer, where, plan);
}

int ffi_bound_layer_workspace(ffi_layer *layer, DLDevice where, size_t *bytes) {
    smm_device device;
    FFI_TRY(ffi_query_device(where, &device));
    apply_options_to_layer(layer);
    const smm_moe_desc desc = linked(layer);
    return ffi_check(smm_moe_workspace_bound(&desc, &device, bytes));
}

static smm_type multiplied_type(const smm_operand *operand) {
    return operand->cast_type != SMM_TYPE_NONE ? operand->cast_type : operand->type;
}

#define FORMAT_FACTS(element, scales) \
    ffi_int(element), ffi_int((scales).type), ffi_int((scales).block_rows), ffi_int((scales).block_k)

int ffi_report_plan(const ffi_plan *plan, const smm_gemm_desc *desc) {
    if (state.observer.type_index != kTVMFFIFunction) {
        return 0;
    }
    char steps[4096];
    (void)smm_plan_describe(plan->plan, steps, sizeof steps);
    TVMFFIAny facts[] = {ffi_string(plan->info.kernel),
                         ffi_string(steps),
                         ffi_int(plan->info.launches),
                         ffi_int((int64_t)plan->info.workspace_bytes),
                         ffi_int(desc->m),
                         ffi_int(desc->n),
                         ffi_int(desc->k),
                         ffi_int(desc->groups),
                         FORMAT_FACTS(multiplied_type(&desc->a), desc->a.scales),
                         FORMAT_FACTS(multiplied_type(&desc->b), desc->b.scales),
                         FORMAT_FACTS(desc->d.type, desc->d_scales)};
    TVMFFIAny ignored = {0};
    FFI_TRY(TVMFFIFunctionCall(state.observer.v_obj, facts, FFI_COUNT(facts), &ignored));
    ffi_release(&ignored);
    return 0;
}

/// set_options(sm_count, batch_invariant, kernel, dry_run, observer): 0, "" and None mean none.
static int set_options(ffi_args args, TVMFFIAny *result) {
    (void)result;
    int64_t sm_count = 0;
    int64_t batch_invariant = 0;
    int64_t dry_run = 0;
    char kernel[KERNEL_CAPACITY] = "";
    FFI_TRY(ffi_read_int(ffi_arg(args, 0), "sm_count", &sm_count));
    FFI_TRY(ffi_read_int(ffi_arg(args, 1), "batch_invariant", &batch_invariant));
    FFI_TRY(ffi_read_string(ffi_arg(args, 2), "kernel", kernel, sizeof kernel));
    FFI_TRY(ffi_read_int(ffi_arg(args, 3), "dry_run", &dry_run));
    if (strcmp(kernel, state.kernel) != 0) {
        clear_table(state.table);  // Keys hold the name's address, not its text.
        memcpy(state.kernel, kernel, sizeof kernel);
    }
    state.sm_limit = sm_count < INT32_MAX ? (int32_t)sm_count : INT32_MAX;
    state.batch_invariant = batch_invariant != 0;
    state.dry_run = dry_run != 0;
    ffi_release(&state.observer);
    return TVMFFIAnyViewToOwnedAny(ffi_arg(args, 4), &state.observer);
}
FFI_EXPORT(set_options)

/// list_kernels(visit): calls visit(name, on_gpu, tile_m, tile_n, tile_k) for each kernel.
static int list_kernels(ffi_args args, TVMFFIAny *result) {
    const TVMFFIAny *visit = ffi_arg(args, 0);
    if (visit->type_index != kTVMFFIFunction) {
        return FFI_INVALID("visit must be a function");
    }
    for (int32_t i = 0; i < smm_kernel_count(); i++) {
        smm_kernel_info info = {.size = sizeof info};
        FFI_TRY(ffi_check(smm_kernel_query(i, &info)));
        TVMFFIAny facts[] = {ffi_string(info.name), ffi_int(info.device_kind == SMM_DEVICE_CUDA), ffi_int(info.tile_m),
                             ffi_int(info.tile_n), ffi_int(info.tile_k)};
        FFI_TRY(TVMFFIFunctionCall(visit->v_obj, facts, FFI_COUNT(facts), result));
        ffi_release(result);
    }
    return 0;
}
FFI_EXPORT(list_kernels)

/// version() -> "major.minor.patch"
static int version(ffi_args args, TVMFFIAny *result) {
    (void)args;
    const TVMFFIAny text = ffi_string(smm_version());
    return TVMFFIAnyViewToOwnedAny(&text, result);
}
FFI_EXPORT(version)
