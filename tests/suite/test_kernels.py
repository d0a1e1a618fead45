"""Forces each kernel of the table, on all that it accepts, with shapes drawn from its tile."""

import itertools

import pytest
from support import binding
from support.binding import Grouping, Type
from support.case import K_GROUPINGS, Spread
from support.families import EPILOGUES, FAMILIES
from support.groups import grouped
from support.kernels import each_kernel

pytestmark = each_kernel


def test_formats(kernel):
    cases = [kernel.case(family, kernel.m, 2 * kernel.n, 3 * kernel.k, data="exact") for family in FAMILIES]
    cases += [kernel.case(family, kernel.m - 1, kernel.n + 8, 4 * kernel.k + 32) for family in FAMILIES]
    cases = [case for case in cases if kernel.accepts(case)]
    # Only a kernel for another card or processor may refuse everything.
    capability = binding.query_device(kernel.device).capability
    assert cases or (kernel.name.startswith("hopper") and capability != 90) or "avx" in kernel.name
    kernel.check(cases)


def test_tile_edges(kernel):
    m, n, k = kernel.m, kernel.n, kernel.k
    shapes = [
        (m, n, k),
        (1, 1, 1),
        (1, n, 2 * k),
        (m - 1, n - 1, k - 1),
        (m + 1, n + 1, k + 1),
        (m // 2 + 1, n - 8, k - 16),
        (2 * m + 3, n // 2 + 2, k + 16),
        (3, 3 * n + 8, 7 * k),
        (m, 2 * n, 0),
        # For kernels that take K only in whole chunks.
        (1, 1, 32),
        (m - 1, n - 1, 2 * k - 32),
        (2 * m + 3, 4 * n + 10, k + 32),
    ]
    outputs = itertools.cycle([("exact", Type.F32), ("normal", Type.BF16)])
    kernel.check(
        kernel.one_each(
            *(
                kernel.shaped(*shape, data=data, d_type=type_)
                for shape, (data, type_) in zip(shapes, outputs, strict=False)
            )
        )
    )


def test_many_tiles_on_few_processors(kernel):
    m, n, k = kernel.m, kernel.n, kernel.k
    kernel.check(
        kernel.one_each(
            kernel.shaped(m, 7 * n, k, sm_limit=1, data="exact"),
            kernel.shaped(3 * m - 1, 5 * n + 8, 5 * k, sm_limit=2, data="exact", d_type=Type.BF16),
            kernel.shaped(2 * m + 5, 4 * n - 3, 11 * k + 32, sm_limit=3, d_type=Type.BF16, b_is_constant=True),
        )
    )


def test_one_tile_on_each_processor(kernel):
    # Such a launch finds its tiles without the scheduler. Two blocks to an SM make more than 256 rows of tiles.
    m, n, k = kernel.m, kernel.n, kernel.k
    tall = (257 * m - 3, 8, k, ":per_sm=2") if kernel.name.endswith("_r2") else (5 * m + m // 4, 3 * n - 8, k, "")
    kernel.check(
        kernel.one_each(
            kernel.shaped(*tall[:3], settings=tall[3], data="exact", d_type=Type.BF16),
            kernel.shaped(m + 1, 3 * n, 2 * k, grouping=Grouping.BATCHED, groups=7, d_type=Type.BF16),
        )
        if kernel.name.startswith("hopper")
        else []
    )


def test_long_k(kernel):
    kinds = ("exact", "same_sign", "outliers")
    kernel.check(kernel.one_each(*(kernel.shaped(kernel.m - 3, kernel.n + 8, 8192 + 64, data=data) for data in kinds)))


def test_epilogues(kernel):
    # A whole tile and a partial one each way, since a kernel may treat them apart.
    shape = kernel.m + 3, 2 * kernel.n + 16, 2 * kernel.k
    kernel.check(kernel.one_each(*(kernel.shaped(*shape, **epilogue) for epilogue in EPILOGUES.values())))


def test_groupings(kernel):
    def maker(grouping, alignment, **options):
        sizes = [k := kernel.k, 0, 3 * k, 2 * k] if grouping in K_GROUPINGS else [1, 0, kernel.m + 5, kernel.m, 0, 7]

        def make(family):
            case = kernel.case(family, kernel.m + 1, kernel.n + 8, 3 * kernel.k, **options)
            return grouped(case, grouping, sizes, 128 if grouping in K_GROUPINGS else alignment)

        return make

    per_group = {"alpha": Spread(Type.F32, "g"), "bias": Spread(Type.BF16, "gn"), "d_type": Type.BF16}
    groupings = [grouping for grouping in Grouping if grouping != Grouping.DENSE]
    kernel.check(
        kernel.one_each(
            *(maker(grouping, 128, data="exact") for grouping in groupings),
            *(maker(grouping, 8, sm_limit=3, **per_group) for grouping in groupings),
            maker(Grouping.OFFSETS, 1, zero_unused_rows=True, d_type=Type.BF16),
        )
    )


def test_small_groups_with_ragged_n_and_k(kernel):
    def maker(d_type):
        return lambda family: grouped(kernel.case(family, 0, 200, 160, d_type=d_type), Grouping.OFFSETS, [3, 5])

    kernel.check(kernel.one_each(maker(Type.BF16), maker(Type.F32)))


def test_split_k(kernel):
    m, n, k = kernel.m, kernel.n, kernel.k
    kernel.check(
        kernel.one_each(
            kernel.shaped(m, n, 4 * k, settings=":split=2", data="exact"),
            kernel.shaped(m - 1, 2 * n + 8, 10 * k + 16, settings=":split=3", d_type=Type.BF16),
            kernel.shaped(m + 1, 5 * n, 9 * k, settings=":split=4", sm_limit=8, **EPILOGUES["swiglu"]),
            kernel.shaped(3, n + 1, 8 * k, settings=":split=7", grouping=Grouping.BATCHED, groups=3, data="exact"),
            kernel.shaped(m, 3 * n, 33 * k, settings=":split=8", **EPILOGUES["accumulate"]),
        )
        if kernel.device == "cuda"
        else []
    )


def test_split_k_of_groups_whose_sizes_only_the_device_knows(kernel):
    # Some clusters get a tile and the others none.
    def ragged(sizes, split, **options):
        return lambda family: grouped(
            kernel.case(family, 0, kernel.n + 8, 9 * kernel.k, f":split={split}", **options), Grouping.OFFSETS, sizes
        )

    kernel.check(
        kernel.one_each(
            ragged([1, 0, 0, 1, 1], 2, data="exact"),
            ragged([0, kernel.m + 1, 0, 2], 3, zero_unused_rows=True, d_type=Type.BF16),
            ragged([3, 0, 5], 4, **EPILOGUES["swiglu"]),
        )
        if kernel.name.startswith("hopper")
        else []
    )


def test_multicast(kernel):
    m, n, k = kernel.m, kernel.n, kernel.k
    settings = ":multicast=2"
    kernel.check(
        kernel.one_each(
            kernel.shaped(2 * m, 2 * n, 3 * k, settings=settings, data="exact"),
            kernel.shaped(3 * m - 1, 3 * n - 8, 9 * k + 16, settings=settings, sm_limit=4, d_type=Type.BF16),
            kernel.shaped(m, n, k, settings=settings, grouping=Grouping.BATCHED, groups=3),
            lambda family: grouped(
                kernel.case(family, 0, 3 * n, 5 * k, settings, sm_limit=6), Grouping.OFFSETS, [2 * m + 1, 0, 3, m]
            ),
        )
        if kernel.name.startswith("hopper")
        else []
    )


def test_equal_shares(kernel):
    # One tile more than the blocks take in a round, so that shares of parts are worth dealing out.
    m, n, k = kernel.m, kernel.n, kernel.k
    options = {"sm_limit": 4, "d_type": Type.BF16}

    def ragged(grouping, settings):
        sizes = [2 * m + 7, 0, m - 1]
        return lambda family: grouped(kernel.case(family, 0, 3 * n, 13 * k, settings, **options), grouping, sizes)

    kernel.check(
        kernel.one_each(
            kernel.shaped(m, 5 * n, 13 * k, settings=":balance=2,multicast=1", data="exact", **options),
            kernel.shaped(3 * m - 5, 6 * n - 8, 3 * k + 16, settings=":balance=2,multicast=2", **options),
            kernel.shaped(m, 3 * n, k, settings=":balance=2", grouping=Grouping.BATCHED, groups=3, sm_limit=4),
            ragged(Grouping.OFFSETS, ":balance=2,multicast=1"),
            ragged(Grouping.MASKED, ":balance=2,multicast=2"),
        )
        if kernel.name.startswith("hopper")
        else []
    )


def test_equal_shares_of_bands(kernel):
    # From fewer bands than blocks to shares that follow whole rounds and run over columns, stacks and groups.
    m, n, k = kernel.m, kernel.n, kernel.k
    kernel.check(
        kernel.one_each(
            kernel.shaped(m + 1, n + 3, 2 * k, settings=":balance=2", data="exact"),
            kernel.shaped(3 * m - 5, 6 * n - 8, 3 * k + 16, settings=":balance=2", sm_limit=7, d_type=Type.BF16),
            kernel.shaped(1024 + m + 9, 2 * n, k, settings=":balance=3", sm_limit=9, data="exact"),
            kernel.shaped(m + 20, 2 * n, 2 * k, settings=":balance=3", grouping=Grouping.BATCHED, groups=3, sm_limit=5),
        )
        if kernel.name.startswith("portable_strips")
        else []
    )


def test_sorted_tiles(kernel):
    # From one round with room for many more tiles to more rounds than are ever sorted.
    m, n, k = max(kernel.m, 16), kernel.n, kernel.k

    def ragged(grouping, sizes, multicast=1, **options):
        settings = f":balance=3,multicast={multicast}"
        return lambda family: grouped(kernel.case(family, 0, 2 * n, 3 * k, settings, **options), grouping, sizes)

    sizes = [3 * m + m // 2, 0, 5, 2 * m + m // 3]
    kernel.check(
        kernel.one_each(
            *(ragged(Grouping.MASKED, sizes, sm_limit=limit, d_type=Type.BF16) for limit in (0, 21, 10, 7, 3)),
            ragged(Grouping.OFFSETS, sizes, 2, sm_limit=10, zero_unused_rows=True),
            ragged(Grouping.OFFSETS, [m + 1 - 11 * (group % 3) for group in range(16)], sm_limit=19, data="exact"),
            ragged(Grouping.MASKED, [0, 0]),
            kernel.shaped(2 * m - 5, 2 * n, 3 * k, settings=":balance=3,multicast=1", sm_limit=7, d_type=Type.BF16),
            kernel.shaped(m, 3 * n, 3 * k, settings=":balance=3,multicast=2", data="exact"),
            kernel.shaped(m - 9, n, k, settings=":balance=3", grouping=Grouping.BATCHED, groups=3, sm_limit=6),
        )
        if kernel.name.startswith("hopper")
        else []
    )


@pytest.mark.parametrize("family", ["groupwise", "groupwise_mn_major"])
def test_scales_that_start_anywhere(kernel, family):
    # Bulk copies start on 16 bytes. These scales do not: rows are odd in number, and groups and splits start between.
    m, n, k = kernel.m, kernel.n, kernel.k
    cases = [
        kernel.case(family, 2 * m + 3, 2 * n, 20 * k, sm_limit=2),
        kernel.case(family, m + 1, n, 20 * k, ":split=2" if kernel.device == "cuda" else ""),
        grouped(kernel.case(family, 0, 2 * n, 8 * k, sm_limit=3), Grouping.OFFSETS, [1, m + 2, 0, 5, m - 1]),
        grouped(kernel.case(family, 0, n, 4 * k, sm_limit=1), Grouping.MASKED, [m + 1, 3, 0, m - 2]),
    ]
    kernel.check([case for case in cases if kernel.accepts(case)])
