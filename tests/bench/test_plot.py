"""python -m scalemm.plot"""

import pytest

from scalemm import plot

from .command import SAMPLE_LIST, bench

HEADER = "routine,backend,m,n,k,median_time,tflops,tb_per_sec\n"
ROWS = """\
mm,scalemm,1,2,3,1,8,2
mm,cublas,1,2,3,2,4,1
mm,scalemm,1,2,3,4,2,.5
mm,cublas,1,2,3,2,4,1
attention,fa2,,,,1,1,1
"""


@pytest.fixture
def results(tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "results.csv"
    path.write_text(HEADER + ROWS)
    return path


def test_the_commands_results_become_two_pictures(results):
    bench("--backends cpu --case_tag '$\\broken{$' --testlist", SAMPLE_LIST, "--output_path", results)
    plot.main([str(results)])
    for name in ("results-speedup.png", "results-roofline.png"):
        assert results.with_name(name).read_bytes().startswith(b"\x89PNG")


def test_each_bar_compares_rows_of_one_run(results):
    rows = plot.read_results(results)
    figure = plot.speed_up_figure(plot.speed_ups(rows), plot.colours_of(rows))
    assert [bar.get_width() for bar in figure.axes[0].patches] == [2, 0.5]
    assert [text.get_text() for text in figure.legends[0].texts] == ["over cublas: geometric mean 1.00"]


@pytest.mark.parametrize(("peaks", "ridge"), [((None, None), [4, 8]), ((1000, 5), [200, 1000])])
def test_the_roof_bends_where_its_limits_meet(results, peaks, ridge):
    rows = plot.read_results(results)
    axes = plot.roofline_figure(rows, plot.colours_of(rows), *peaks).axes[0]
    assert axes.lines[0].get_xydata()[1].tolist() == ridge
    assert axes.collections[0].get_offsets().tolist() == [[4, 8], [4, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lacks the comma-separated columns backend"),
        (HEADER, "holds no results"),
        (HEADER + "mm,scalemm,1,2,3,nan,1,1\n", "line 2: median_time is 'nan'"),
        (HEADER + "mm,scalemm,1,2\n", "line 2: median_time is ''"),
    ],
)
def test_a_bad_file_is_refused(results, content, message):
    results.write_text(content)
    with pytest.raises(SystemExit, match=message):
        plot.main([str(results)])
