"""Small calls that between them reach every kernel, as lists that each keep to a few kernels.

A tool takes long to instrument a kernel at its first use in a process, so one process gets the whole of a list. Each
list starts with the calls that matter most.
"""

import dataclasses
import random

from support import binding
from support.bad_counts import BAD_COUNTS, bad_case
from support.binding import Grouping, ScaleRule, Type
from support.case import K_GROUPINGS
from support.families import EPILOGUES, FAMILIES, case_of
from support.groups import grouped
from support.kernels import KERNELS, QUANTIZING
from support.layers import LayerCase
from support.quantizing import Layout
from support.schemes import SCHEMES, random_layout

from sanitizer.recording import Experts, Product, repacking, round_trip

# More steps along K than any kernel has stages, over the tiles that one block takes in turn.
STEPS = 7


def of_kernel(kernel):
    m, n, k = kernel.m, kernel.n, kernel.k
    makers = [
        kernel.shaped(m + 3, n + 8, STEPS * k - 32, sm_limit=1, d_type=Type.BF16, b_is_constant=True),
        lambda family: grouped(kernel.case(family, 0, 200, 160, **EPILOGUES["swiglu"]), Grouping.OFFSETS, [3, 5]),
    ]
    if kernel.device == "cuda":
        makers += [
            kernel.shaped(m - 1, n - 3, 3 * k, settings=":split=2"),
            kernel.shaped(m - 1, 3 * n - 8, 2 * k, settings=":multicast=2", sm_limit=2, **EPILOGUES["gelu"]),
            kernel.shaped(m + 3, 300, 2 * k, d_type=Type.E4M3, d_rule=ScaleRule.AMAX, d_scale_layout="transposed"),
        ]
    return [Product(case, kernel.device) for case in kernel.one_each(*makers)]


def of_groupings(device, kernel):
    cases = []
    for family in ("1x128_by_1x128", "nvfp4"):
        case = case_of(family, 21, 72, 256, d_type=Type.BF16)
        for grouping in Grouping:
            cases.append(grouped(case, grouping, [1, 0, 133], 128 if grouping in K_GROUPINGS else 8))
        cases.append(grouped(case.but(zero_unused_rows=True), Grouping.ALIGNED_ENDS, [1, 0, 33]))
        cases += [bad_case(name, family) for name in BAD_COUNTS if device == "cuda"]
    return [Product(case.but(kernel=kernel), device) for case in cases]


def of_prepasses(device):
    cases = [case_of(family, 5, 40, 288) for family in FAMILIES]
    cases += [case.but(kernel="portable") for case in cases if case.b.prepacked and device == "cuda"]  # They unpack.
    for family in ("groupwise", "bf16", "mxfp8", "cast_both"):
        case = case_of(family, 9, 24, 131)
        for layout in ("odd", "transposed", "sliced"):
            cases.append(case.but(a=case.a.but(layout=layout), b=case.b.but(layout=layout), d_layout=layout))
    return [Product(case, device) for case in cases]


def of_quantisers(device, real_type):
    calls = []
    for scheme in SCHEMES.values():
        calls += round_trip(scheme, (1, 131, 400), real_type, device)
    calls += round_trip(SCHEMES["tensor"], (2, 72, 272), real_type, device, Layout(real="transposed", data="padded"))
    calls += round_trip(SCHEMES["row"], (1, 3, 7168), real_type, device)
    return calls


def of_layouts(device):
    calls = []
    for scheme in SCHEMES.values():
        chooser, shape = random.Random(repr(dataclasses.astuple(scheme))), (2, 32, 131)
        real, before, after = (random_layout(scheme, shape[1], chooser) for _ in range(3))
        calls += round_trip(scheme, shape, Type.BF16, device, real, counts=[7, 32])
        calls.append(repacking(scheme, shape, before, after))
    for shape in [(2, 160, 2304), (2, 32, 576)]:
        rows, tiles = Layout(), Layout(scales="128x4", shuffled=True)
        calls += [repacking(SCHEMES["nvfp4"], shape, *layouts) for layouts in [(rows, tiles), (tiles, rows)]]
    return calls


def of_experts(device):
    cases = [
        LayerCase(2, block=(1, 128)),
        LayerCase(16, top_k=9, experts=70, block=(1, 0), has_map=True, sm_limit=2),
        LayerCase(16, top_k=9, experts=3, has_map=True, sm_limit=2),
        LayerCase(3, top_k=32, experts=70, type=Type.F16),
        LayerCase(11, block=(1, 128), has_fp8_tokens=True),
        LayerCase(7, top_k=1, block=(1, 128), weights_on_input=True),
        LayerCase(19, hidden=320, width=64, block=(1, 128), has_fp8_tokens=True, packs_int4=True),
        LayerCase(17, block=(1, 128)),
        LayerCase(40, has_fp8_weights=True, has_map=True),
        LayerCase(21, type=Type.F16, has_fp8_weights=True, sm_limit=1),
        LayerCase(40, block=(1, 0), has_map=True, weights_on_input=True),
        LayerCase(9, hidden=131, width=75, has_up=True),
        LayerCase(70, top_k=31, experts=40, hidden=144, width=32, block=(1, 0), sm_limit=1),
        LayerCase(20, block=(0, 0), slice_tokens=8),
        LayerCase(5, hidden=133, type=Type.F16, block=(1, 128), has_up=True),
        LayerCase(5, type=Type.F32, block=(1, 0), has_up=True),
        LayerCase(30, hidden=64, width=2200, block=(1, 0)),
        LayerCase(1, hidden=1792, width=128, block=(1, 128)),
        LayerCase(13, experts=40, hidden=320, width=64, packs_int4=True, sm_limit=3),
    ]
    return [Experts(case, device) for case in cases]


def of_gathering():
    """Both ways of following the stages, with tiles of each height and a K that ends within a step."""
    case = LayerCase(150, hidden=STEPS * 128 - 64, width=128, sm_limit=1)
    int4 = dataclasses.replace(case, packs_int4=True)
    cases = {
        "fp8_128x256": dataclasses.replace(case, block=(1, 128)),
        "unscaled_128x256": dataclasses.replace(case, block=(1, 0), has_map=True),
        "16bit_128x192": case,
        **dict.fromkeys(["rel_32x256", "rel_64x256", "rel_192x128"], int4),
    }
    return [Experts(case, "cuda", f"hopper_gathering_{name}") for name, case in cases.items()]


def of_quantizing(kernel):
    result = {"d_type": Type.E4M3, "d_rule": ScaleRule.AMAX, "sm_limit": 1}
    gate = EPILOGUES["swiglu"] | result
    makers = [kernel.shaped(kernel.m + 3, 384, STEPS * kernel.k, **result), kernel.shaped(9, 512, kernel.k, **gate)]
    return [Product(case, kernel.device) for case in kernel.one_each(*makers)]


def for_every_tool(device, prefix=""):
    """With a `prefix`, only the lists of the product kernels whose names start so."""
    lists = [of_kernel(kernel) for kernel in KERNELS if kernel.device == device and kernel.name.startswith(prefix)]
    if binding.query_device(device).capability == 90:
        lists += [of_quantizing(kernel) for kernel in QUANTIZING if kernel.name.startswith(prefix)]
        lists += [[each for each in of_gathering() if each.kernel.startswith(prefix)]]
    if not prefix:
        lists += [of_groupings(device, kernel) for kernel in ([None, "portable"] if device == "cuda" else [None])]
        lists += [of_quantisers(device, real_type) for real_type in (Type.BF16, Type.F16, Type.F32)]
        lists += [of_prepasses(device), of_layouts(device), of_experts(device)]
    return [calls for calls in lists if calls]


def of_layers():
    """Only those of layers of experts, a list to a call."""
    is_hopper = binding.query_device("cuda").capability == 90
    return [[each] for each in of_experts("cuda") + (of_gathering() if is_hopper else [])]


def for_memcheck(device):
    """Too large for the slower tools. Its last tile of rows is partial, and ends where the scales' buffer does."""
    return [Product(case_of("fp8_row", 8352, 1536, 4096, d_type=Type.BF16), device)]
