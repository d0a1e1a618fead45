"""cuBLASLt's batched FP8 product, which PyTorch does not expose."""

import ctypes as ct

import torch

_F32, _BF16, _E4M3, _COMPUTE_32F = 0, 14, 28, 68
_TRANSA, _A_SCALE, _B_SCALE = 3, 17, 18
_BATCH_COUNT, _BATCH_STRIDE, _MAX_WORKSPACE = 5, 6, 1
_WORKSPACE_BYTES = 32 << 20


class CublasLtBmm:
    """out[b] = sa * sb * a[b] @ w[b].T for e4m3 a (b, m, k) and w (b, n, k), with cuBLASLt's first choice."""

    def __init__(self, batch: int, m: int, n: int, k: int, sa: torch.Tensor, sb: torch.Tensor) -> None:
        self._lib = ct.CDLL("libcublasLt.so.13")
        self._scales = sa, sb
        self._workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        self._shape = batch, m, n
        self._handle = self._create("cublasLtCreate")
        self._desc = self._create("cublasLtMatmulDescCreate", _COMPUTE_32F, _F32)
        for key, value in (
            (_TRANSA, ct.c_int(1)),
            (_A_SCALE, ct.c_void_p(sb.data_ptr())),
            (_B_SCALE, ct.c_void_p(sa.data_ptr())),
        ):
            self._set("cublasLtMatmulDescSetAttribute", self._desc, key, value)
        self._w, self._a, self._d = (
            self._layout(t, r, c, batch) for t, r, c in ((_E4M3, k, n), (_E4M3, k, m), (_BF16, n, m))
        )
        preference = self._create("cublasLtMatmulPreferenceCreate")
        self._set("cublasLtMatmulPreferenceSetAttribute", preference, _MAX_WORKSPACE, ct.c_size_t(_WORKSPACE_BYTES))
        self._algo, found = (ct.c_uint64 * 12)(), ct.c_int()
        self._call(
            "cublasLtMatmulAlgoGetHeuristic",
            self._handle,
            self._desc,
            self._w,
            self._a,
            self._d,
            self._d,
            preference,
            1,
            self._algo,
            ct.byref(found),
        )

    def _call(self, name: str, *args: object) -> None:
        if status := getattr(self._lib, name)(*args):
            raise RuntimeError(f"{name} returned {status}")

    def _create(self, name: str, *args: object) -> ct.c_void_p:
        made = ct.c_void_p()
        self._call(name, ct.byref(made), *args)
        return made

    def _set(self, name: str, target: ct.c_void_p, key: int, value: ct._SimpleCData) -> None:
        self._call(name, target, key, ct.byref(value), ct.c_size_t(ct.sizeof(value)))

    def _layout(self, dtype: int, rows: int, cols: int, batch: int) -> ct.c_void_p:
        layout = self._create(
            "cublasLtMatrixLayoutCreate", dtype, ct.c_uint64(rows), ct.c_uint64(cols), ct.c_int64(rows)
        )
        self._set("cublasLtMatrixLayoutSetAttribute", layout, _BATCH_COUNT, ct.c_int(batch))
        self._set("cublasLtMatrixLayoutSetAttribute", layout, _BATCH_STRIDE, ct.c_int64(rows * cols))
        return layout

    def multiply(self, a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        out = torch.empty(self._shape, dtype=torch.bfloat16, device="cuda")
        pa, pw, pd, ws = (ct.c_void_p(t.data_ptr()) for t in (a, w, out, self._workspace))
        self._call(
            "cublasLtMatmul",
            self._handle,
            self._desc,
            ct.byref(ct.c_float(1)),
            pw,
            self._w,
            pa,
            self._a,
            ct.byref(ct.c_float(0)),
            pd,
            self._d,
            pd,
            self._d,
            self._algo,
            ws,
            ct.c_size_t(_WORKSPACE_BYTES),
            ct.c_void_p(torch.cuda.current_stream().cuda_stream),
        )
        return out
