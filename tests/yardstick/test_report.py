"""Verdicts and the chart, on made-up results that are a known multiple of the recorded times."""

import csv

import pytest
from benchmarks.yardstick import results
from benchmarks.yardstick.chart import write_chart
from benchmarks.yardstick.report import print_markdown, report
from benchmarks.yardstick.targets import PREDECODED

SUITE = "weight-only"
PORTABLE = "scalemm:kernel=portable"


def rows_at(speed, contestant="scalemm"):
    with results.COMPLETE_RUN.open() as file:
        recorded = [row for row in csv.DictReader(file) if (row["suite"], row["contestant"]) == (SUITE, PREDECODED)]
    return [row | {"contestant": contestant, "us": float(row["us"]) / speed, "ok": 1} for row in recorded]


@pytest.fixture
def saved(tmp_path):
    def save(rows):
        with (tmp_path / "results.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, results.COLUMNS)
            writer.writeheader()
            writer.writerows(rows)
        return tmp_path / "results.csv"

    return save


def test_a_bar_that_is_met(saved, capsys):
    path = saved(rows_at(2) + rows_at(1.5, PORTABLE))
    assert report(path) == 0
    print_markdown(path)
    printed = capsys.readouterr().out
    assert "(recorded) <- bar 1.80, worst 1.15: met" in printed
    assert "| 18 | 2.00x | 2.00x | 2.00x | 1.80x | 2.70x | 0.75x |" in printed


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (rows_at(1.7), "1.15: SHORT"),
        (rows_at(1.1)[:1] + rows_at(3)[1:], "1.15: SHORT"),
        (rows_at(2) + rows_at(1, PORTABLE), "bar 0.60: SHORT"),
        (rows_at(2)[1:], "only 17 of 18 cases ran"),
        ([rows_at(2)[0] | {"ok": 0}, *rows_at(2)[1:]], "scalemm absent, failed or out of tolerance in 1"),
        (rows_at(2) + rows_at(2, PORTABLE)[2:], f"{PORTABLE} absent, failed or out of tolerance in 2"),
        ([row | {"device": "another card"} for row in rows_at(2)], f"not met: {SUITE}"),
        ([], "no results"),
    ],
)
def test_a_bar_that_is_not(saved, capsys, rows, reason):
    assert report(saved(rows)) == 1
    assert reason in capsys.readouterr().out


def test_the_chart_shows_each_suite_and_its_mean(saved, tmp_path):
    write_chart(saved(rows_at(2.34)), tmp_path / "speed.svg")
    picture = (tmp_path / "speed.svg").read_text()
    assert f">{SUITE}<" in picture
    assert ">2.34x<" in picture
