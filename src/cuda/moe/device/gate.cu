// Applies a gated activation to gates and partners that separate products have made, in SMM_SOURCE_TYPE.
#include "cuda/device/epilogue.cuh"
#include "cuda/moe/device/vectors.cuh"

extern "C" __global__ void __launch_bounds__(SMM_MOE_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_moe_gate_params params) {
    const smm_moe_gate &gate = params.gate;
    const smm_gate constants = smm_gate_of(gate.activation, gate.gate_limit);
    smm_grid_launch_dependents();
    smm_grid_dependency_wait();
    const uint32_t vectors = __ldca(gate.row_count) * params.row_vectors;
#pragma unroll 1
    for (uint32_t vector = blockIdx.x * blockDim.x + threadIdx.x; vector < vectors; vector += gridDim.x * blockDim.x) {
        const uint32_t row = vector / params.row_vectors;
        const uint32_t column = (vector - row * params.row_vectors) * SMM_MOE_SUMMED_COLUMNS;
        const int64_t offset = row * gate.gates.row_bytes + column * (kSourceBits / 8);
        auto chunk = smm_read_vector<SMM_MOE_SUMMED_COLUMNS>(gate.gates.data + offset, gate.columns - column);
        const auto other = smm_read_vector<SMM_MOE_SUMMED_COLUMNS>(gate.partners + offset, gate.columns - column);
        float values[SMM_MOE_SUMMED_COLUMNS];
        float partners[SMM_MOE_SUMMED_COLUMNS];
        smm_decode_chunk<kSourceType>(chunk, values);
        smm_decode_chunk<kSourceType>(other, partners);
        smm_with_gate(gate.activation, constants, [&](auto function) {
#pragma unroll
            for (int i = 0; i < SMM_MOE_SUMMED_COLUMNS; i++) {
                values[i] = function(values[i], partners[i]);
            }
        });
        smm_encode_chunk<kSourceType>(values, chunk);
        smm_store_vectors(gate.gates.data + offset, chunk.words);
    }
}
