"""The search for cliffs, on made-up times, and its calls on a small shape."""

import pytest
from benchmarks import m_sweep


def test_only_a_lasting_loss_to_a_larger_m_is_a_cliff():
    steady = {1: 10.9, 2: 10, 3: 30, 4: 20, 5: 26, 6: 23, 7: 24}
    first_look = steady | {4: 90}

    def time(some, **_):
        return {m: (first_look if len(some) == 1 else steady)[m] for m in some}

    assert m_sweep.find_cliffs(time, list(steady)) == (first_look, [(3, 30, 6, 23), (5, 26, 6, 23)])


@pytest.mark.parametrize("pair", m_sweep.PAIRS, ids="-".join)
def test_each_m_gets_a_time_and_a_kernel(pair):
    rows, _ = m_sweep.sweep(*pair, 256, 256, [1, 17])
    assert [row[2] for row in rows] == [1, 17]
    assert all(float(time) > 0 and kernel for *_, time, kernel in rows)
