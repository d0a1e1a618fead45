// The table of Hopper kernels, and the choice of the legal one that is predicted to be fastest.
#include "cuda/hopper/hopper.h"

enum { HOPPER_CAPABILITY = 90 };

#define SMM_KERNEL(name, ...) extern smm_cuda_image smm_image_##name;
#include "cuda/hopper/kernels.def"
#undef SMM_KERNEL

#define SMM_KERNEL(name, loop, tile_m, tile_n, tile_k, residents, teams, a, b, scales) \
    {&smm_image_##name, SMM_LOOP_##loop, tile_m,       tile_n,       tile_k,           \
     residents,         teams,           SMM_TYPE_##a, SMM_TYPE_##b, SMM_TYPE_##scales},
const smm_hopper_kernel smm_hopper_kernels[] = {
#include "cuda/hopper/kernels.def"
};
#undef SMM_KERNEL

enum { KERNEL_COUNT = sizeof smm_hopper_kernels / sizeof smm_hopper_kernels[0] };

static void kernel_query(int32_t index, smm_kernel_info *info) {
    const smm_hopper_kernel *kernel = &smm_hopper_kernels[index];
    info->name = kernel->image->name;
    info->tile_m = kernel->tile_m;
    info->tile_n = kernel->tile_n;
    info->tile_k = kernel->tile_k;
}

// A whole name means that kernel alone, even if longer names start with it.
static int32_t find_named_kernel(const smm_forcing *forcing) {
    for (int32_t i = 0; i < KERNEL_COUNT && forcing->prefix_length > 0; i++) {
        const char *name = smm_hopper_kernels[i].image->name;
        if (smm_forcing_allows_kernel(forcing, name) && name[forcing->prefix_length] == '\0') {
            return i;
        }
    }
    return -1;
}

// Sets the choice's kernel and pre-passes if a kernel that meets these needs has a better launch than `best`.
static void improve_choice(const smm_gemm_desc *desc, const smm_hopper_needs *needs, const smm_device *device,
                           const smm_forcing *forcing, smm_hopper_launch *best, smm_cuda_choice *choice) {
    smm_prepasses prepasses;
    smm_prepasses_plan(desc, needs->a_prepass, needs->b_prepass, &prepasses);
    const int32_t named = find_named_kernel(forcing);
    int32_t better = -1;
    for (int32_t i = 0; i < KERNEL_COUNT; i++) {
        const smm_hopper_kernel *kernel = &smm_hopper_kernels[i];
        smm_gemm_desc moved;
        const smm_gemm_desc *product = smm_hopper_move_column_scales(kernel, &prepasses.rewritten, &moved);
        if ((named < 0 || i == named) && smm_hopper_kernel_is_legal(kernel, needs, product) &&
            smm_forcing_allows_kernel(forcing, kernel->image->name) &&
            smm_hopper_improve_launch(kernel, product, device, forcing, best)) {
            better = i;
        }
    }
    if (better >= 0) {
        choice->kernel = better;
        choice->prepasses = prepasses;
    }
}

static bool choose(const smm_gemm_desc *desc, const smm_device *device, const smm_forcing *forcing,
                   smm_cuda_choice *choice) {
    smm_hopper_needs needs;
    if (device->capability != HOPPER_CAPABILITY || !smm_hopper_find_needs(desc, &needs)) {
        return false;
    }
    smm_hopper_launch best = {0};
    improve_choice(desc, &needs, device, forcing, &best, choice);
    // An outlier of 30 times keeps a row of e4m3 from folding, and the exact route is then slower than decoding.
    // So that is folded only where a forced name leaves no other kernel.
    const bool wants_folding = desc->a.type == SMM_TYPE_E2M1 || best.blocks == 0;
    if (wants_folding && smm_hopper_find_folded_needs(desc, &needs)) {
        improve_choice(desc, &needs, device, forcing, &best, choice);
    }
    if (best.blocks == 0) {
        return false;
    }
    const smm_gemm_desc *rewritten = &choice->prepasses.rewritten;
    choice->blocks = best.blocks;
    choice->settings[SMM_SETTING_SPLIT] = best.split;
    choice->settings[SMM_SETTING_MULTICAST] = best.multicast;
    choice->settings[SMM_SETTING_PER_SM] = best.per_sm;
    choice->settings[SMM_SETTING_BALANCE] = best.balance;
    choice->workspace_bytes = smm_schedule_workspace_bytes(rewritten);
    choice->launches = 1;
    if (smm_hopper_needs_group_maps(rewritten)) {
        choice->workspace_bytes += 2 * (size_t)rewritten->groups * sizeof(smm_tensor_map);
        choice->launches++;
    }
    return true;
}

const smm_cuda_family smm_hopper_family = {KERNEL_COUNT, kernel_query, choose, smm_hopper_run};
