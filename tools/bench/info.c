#include "info.h"

#include <stdio.h>

#include "backend.h"
#include "messages.h"

static void print_gpu(int32_t index) {
    smm_device device = {.size = sizeof device};
    if (smm_device_query(SMM_DEVICE_CUDA, index, &device) != SMM_OK) {
        printf("  cuda:%d  %s: not usable: %s\n", index, device.name, smm_last_error());
        return;
    }
    printf("  cuda:%d  %s: compute capability %d.%d, %d SMs, %.0f MiB of L2, %.1f GiB at %.2f TB/s", index, device.name,
           device.capability / 10, device.capability % 10, device.processors, (double)device.l2_bytes / 0x1p20,
           (double)device.memory_bytes / 0x1p30, (double)device.memory_bytes_per_s / 1e12);
    for (int bits = 16; bits >= 8; bits /= 2) {
        if (peak_tflops(&device, bits) > 0) {
            printf(", %d-bit peak %.0f TFLOPS", bits, peak_tflops(&device, bits));
        }
    }
    putchar('\n');
}

static void print_devices(void) {
    const place *cpu = cpu_place();
    int32_t gpus = 0;
    puts("Devices:");
    if (cpu) {
        printf("  cpu     %s: %d threads, %.1f GiB\n", cpu->device.name, cpu->device.processors,
               (double)cpu->device.memory_bytes / 0x1p30);
    }
    if (smm_device_count(SMM_DEVICE_CUDA, &gpus) != SMM_OK) {
        printf("  cuda    none: %s\n", smm_last_error());
    }
    for (int32_t index = 0; index < gpus; index++) {
        print_gpu(index);
    }
}

static void print_backends(void) {
    bool has_gpu = gpu_place() != NULL;
    puts("Back ends:");
    for (int id = BACKEND_SCALEMM; id <= BACKEND_CUDNN; id++) {
        const backend *each = find_backend(id);
        char text[128];
        if (each && each->probe(text, sizeof text)) {
            bool runs = has_gpu || id == BACKEND_SCALEMM || id == BACKEND_CPU;
            printf("  %-9s %s%s\n", backend_names[id], text, runs ? "" : ", but it needs a GPU");
        } else {
            printf("  %-9s absent: %s\n", backend_names[id], failure());
        }
    }
}

void print_info(void) {
    print_devices();
    print_backends();
    puts("Kernels:");
    for (int32_t index = 0; index < smm_kernel_count(); index++) {
        smm_kernel_info kernel = {.size = sizeof kernel};
        if (smm_kernel_query(index, &kernel) == SMM_OK) {
            printf("  %-4s  %s (tile %d x %d x %d)\n", kernel.device_kind == SMM_DEVICE_CPU ? "cpu" : "cuda",
                   kernel.name, kernel.tile_m, kernel.tile_n, kernel.tile_k);
        }
    }
}
