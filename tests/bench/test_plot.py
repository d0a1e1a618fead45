"""python -m scalemm.plot"""

import csv
import random
import re
from xml.etree import ElementTree

import pytest

from scalemm import plot

from .command import SAMPLE_LIST, SMALL, bench, run_list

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


def test_layers_of_experts_that_differ_in_top_k_are_two_cases(results):
    rows = ["scalemm,1,1", "scalemm-bf16,1,8", "scalemm,4,2", "scalemm-bf16,4,4"]
    results.write_text(
        "backend,top_k,median_time,m,n,k,tflops,tb_per_sec\n" + "".join(f"{x},1,2,3,1,1\n" for x in rows)
    )
    bars = plot.speed_ups(plot.read_results(results))
    assert [(bar.label, bar.speed_up) for bar in bars] == [("1x2x3  top_k=1", 8), ("1x2x3  top_k=4", 2)]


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
        (HEADER + "mm,scalemm,1,2,3\n", "line 2: median_time is ''"),
        (HEADER + "mm,scalemm,1,2,3,1,5,1,1\n", "line 2 has 9 cells, but the header has 8"),
        (HEADER + 'mm,scalemm,1,2,3,"1,234",1,1\n', "line 2: median_time is '1,234', which may be 1234 or 1.234"),
        (HEADER + "mm,scalemm,1,2,3,0.5,0.25,1.234.567\n", "line 2: tb_per_sec is '1.234.567'"),
        (HEADER.replace("routine", "M") + ROWS, "more than one column m"),
    ],
)
def test_a_bad_file_is_refused(results, content, message):
    results.write_text(content)
    with pytest.raises(SystemExit, match=message):
        plot.main([str(results)])


def save(path, rows, cell=str, name=str, encoding="utf-8", above="", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(above)
        csv.writer(file, **dialect).writerows([map(name, rows[0]), *(map(cell, row.values()) for row in rows)])
    return path


def with_commas(cell):
    return cell.replace(".", ",") if re.fullmatch(r"[-\d.e]+", cell) else cell


# Each differs from the first in a flag that has no effect on the shape.
NAMESAKES = ["mm_fp4", "mm_fp4 --use_128x4_sf_layout", "mm_fp4 --use_mxfp4", "mm_bf16", "mm_bf16 --bias"]


@pytest.fixture(scope="module")
def namesakes(tmp_path_factory):
    """Rows in which the back end `cpu` takes 2, 3, 4, 5 and 6 times as long as scalemm."""
    lines = "\n".join(f"-R {flags}" for flags in NAMESAKES)
    _, rows = run_list(tmp_path_factory.mktemp("bench"), lines, "--m 4 --n 1024 --k 32 --backends cpu --case_tag=-é")
    for index, (ours, theirs) in enumerate(zip(rows[::2], rows[1::2], strict=True)):
        ours["median_time"], theirs["median_time"] = str(0.25 / 4**index), str((index + 2) * 0.25 / 4**index)
    return rows


def test_cases_of_one_shape_are_told_apart(tmp_path, namesakes):
    bars = plot.speed_ups(plot.read_results(save(tmp_path / "results.csv", namesakes)))
    assert {bar.label.removeprefix("-é  "): bar.speed_up for bar in bars} == {
        "mm_fp4  4x1024x32": 2,
        "mm_fp4  4x1024x32  use_128x4_sf_layout": 3,
        "mm_fp4  4x1024x32  use_mxfp4": 4,
        "mm_bf16  4x1024x32": 5,
        "mm_bf16  4x1024x32  bias": 6,
    }


SPREADSHEETS = {
    "semicolons and decimal commas": {"delimiter": ";", "cell": with_commas},
    "quoted decimal commas": {"cell": with_commas, "quoting": csv.QUOTE_ALL},
    "tabs": {"delimiter": "\t", "lineterminator": "\r"},
    "a byte-order mark": {"encoding": "utf-8-sig"},
    "words in the header": {"name": lambda name: f" {name.replace('_', ' ').title()} "},
    "capitals": {"cell": lambda cell: cell.upper() if cell in ("True", "False") else cell, "name": str.upper},
    "thousands": {"cell": lambda cell: f"{int(cell):,}.00" if cell.isdigit() else cell},
    "no apostrophes": {"cell": lambda cell: cell.lstrip("'")},
    "a title": {"above": "sep=;\nTimes of each backend\n\n", "delimiter": ";"},
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_a_file_that_was_sorted_and_saved_again_reads_the_same(tmp_path, namesakes, form):
    shuffled = [dict(reversed(row.items())) | {"note": str(index)} for index, row in enumerate(namesakes)]
    random.Random(0).shuffle(shuffled)
    clean = plot.read_results(save(tmp_path / "clean.csv", namesakes))
    assert plot.read_results(save(tmp_path / "untidy.csv", shuffled, **SPREADSHEETS[form])) == clean


def test_rows_that_no_column_tells_apart_are_not_paired_by_guess(results, capsys):
    results.write_text(HEADER + "mm,scalemm,1,2,3,1,8,2\nmm,scalemm,1,2,3,9,8,2\nmm,cublas,1,2,3,2,4,1\n")
    assert plot.speed_ups(plot.read_results(results)) == []
    assert "2 rows of scalemm fit it; tell them apart with --case_tag" in capsys.readouterr().out


def test_any_tag_gives_a_well_formed_svg_with_labelled_points(results):
    tags = ["a\x01b\x1b\x0c", "<!-- & ]]> --->", "$\\broken{$ $", "\ufffe", "\udcff", "x" * 5000 + "-"]
    lines = "\n".join(f"{SMALL} --case_tag='{tag}'" for tag in tags)
    results.with_name("list.txt").write_bytes(lines.encode(errors="surrogateescape"))
    assert bench("--backends cpu --testlist", results.with_name("list.txt"), "--output_path", results).status == 0
    plot.main([str(results), "--format", "svg"])
    for name in ("results-speedup.svg", "results-roofline.svg"):
        assert ElementTree.parse(results.with_name(name)).getroot().tag.endswith("svg")
        assert results.with_name(name).read_text().count("4x8x16") == len(tags)
