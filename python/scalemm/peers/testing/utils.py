"""FlashInfer's test utilities, under the path `flashinfer.testing.utils`."""

from scalemm.peers.cute_dsl.blockscaled_gemm import create_scale_factor_tensor
from scalemm.peers.testing._fp8 import dequantize_fp8, quantize_fp8
from scalemm.peers.testing._timing import bench_gpu_time, bench_gpu_time_with_cudagraph

__all__ = [
    "bench_gpu_time",
    "bench_gpu_time_with_cudagraph",
    "create_scale_factor_tensor",
    "dequantize_fp8",
    "quantize_fp8",
]
