// A C++ program that multiplies, so that it needs all that the library links to.
#include <scalemm.h>

#include <cstdint>
#include <cstdio>

int main() {
    alignas(16) const std::uint16_t two = 0x4000;  // In bf16.
    alignas(16) float product = 0;
    smm_gemm_desc desc{};
    desc.size = sizeof desc;
    desc.m = desc.n = desc.k = 1;
    desc.a.type = desc.b.type = SMM_TYPE_BF16;
    desc.d.type = SMM_TYPE_F32;
    smm_gemm_args args{};
    args.size = sizeof args;
    args.a.data = args.b.data = &two;
    args.d = &product;

    smm_plan *plan = nullptr;
    const bool ran = smm_plan_create(&desc, nullptr, &plan) == SMM_OK && smm_gemm(plan, &args, nullptr) == SMM_OK;
    smm_plan_destroy(plan);
    std::printf("2 x 2 is %g %s\n", product, ran ? "" : smm_last_error());
    return ran && product == 4 ? 0 : 1;
}
