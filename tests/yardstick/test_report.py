"""Verdicts, the chart and the table, on made-up results."""

import csv
import shutil

import pytest
from benchmarks.yardstick import publish
from benchmarks.yardstick.report import report
from benchmarks.yardstick.results import COLUMNS
from benchmarks.yardstick.suites import SUITES, label
from benchmarks.yardstick.targets import TARGETS

SUITE = "weight-only"
PORTABLE = "scalemm:kernel=portable"
TARGET = TARGETS[SUITE]


def rows_at(speed, contestant="scalemm"):
    row = {"device": "a card", "suite": SUITE, "contestant": contestant, "us": 100 / speed, "ok": 1}
    return [row | {"case": label(case)} for case in SUITES[SUITE].cases]


# Each is the faster in half of the cases, where it has a speed of 1.
HUMMING = rows_at(1, "peer:humming")[:9] + rows_at(0.5, "peer:humming")[9:]
MARLIN = rows_at(0.5, "peer:marlin")[:9] + rows_at(1, "peer:marlin")[9:]
PEERS = HUMMING + MARLIN


@pytest.fixture
def saved(tmp_path):
    def save(rows, name="results.csv"):
        with (tmp_path / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS)
            writer.writeheader()
            writer.writerows(rows)
        return [tmp_path / name]

    return save


def test_a_bar_that_is_met(saved, capsys):
    unknown = [PEERS[0] | {"suite": "another"}]
    assert report(saved(PEERS + rows_at(1.01 * TARGET.bar) + rows_at(TARGET.bar, PORTABLE) + unknown)) == 0
    assert f"<- bar {TARGET.bar:.2f}, worst {TARGET.worst:.2f}: met" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (PEERS + rows_at(0.99 * TARGET.bar), "SHORT; goal"),
        (PEERS + rows_at(0.99 * TARGET.worst)[:1] + rows_at(9)[1:], "SHORT; goal"),
        (PEERS + rows_at(9) + rows_at(1, PORTABLE), "bar 0.60: SHORT"),
        (HUMMING[1:] + MARLIN[1:] + rows_at(9)[1:], "only 17 of 18 cases ran"),
        (HUMMING[1:] + MARLIN[1:] + rows_at(9), "no peer ran in 1 cases"),
        (HUMMING + rows_at(9), "peer:marlin did not run"),
        ([*PEERS, rows_at(9)[0] | {"ok": 0}, *rows_at(9)[1:]], "scalemm absent, failed or out of tolerance in 1"),
        (PEERS + rows_at(9) + rows_at(9, PORTABLE)[2:], f"{PORTABLE} absent, failed or out of tolerance in 2"),
    ],
)
def test_a_bar_that_is_not(saved, capsys, rows, reason):
    assert report(saved(rows)) == 1
    assert reason in capsys.readouterr().out


def test_times_of_different_runs_give_no_verdict_and_of_different_cards_no_report(saved, capsys):
    assert report(saved(PEERS, "peers.csv") + saved(rows_at(9))) == 1
    assert "from another run" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="a card and another"):
        report(saved([*PEERS, rows_at(9)[0] | {"device": "another"}]))


def test_publishing_rewrites_the_chart_and_the_table(saved, tmp_path, capsys):
    page = tmp_path / "performance.md"
    shutil.copy(publish.DOCS / page.name, page)
    publish.publish(saved(HUMMING + rows_at(2)), tmp_path)
    assert "| Humming | 18 | 2.83x | 2.00x | 4.00x |\n\nIn every suite, peer:marlin did not run." in page.read_text()
    capsys.readouterr()

    publish.publish(saved(PEERS + rows_at(2.34)), tmp_path)
    table = capsys.readouterr().out
    assert table.endswith("| Humming, Marlin | 18 | 2.34x | 2.34x | 2.34x |\n")
    assert f"<!-- begin suites -->\n{table}<!-- end suites -->" in page.read_text()
    picture = (tmp_path / "speed.svg").read_text()
    assert f">{SUITE}<" in picture
    assert ">2.34x<" in picture
