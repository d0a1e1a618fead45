"""An old results file lasts until a new row is safely stored."""

import os
import resource
import subprocess

import pytest

from .command import BUILD, SMALL, bench, read_rows

OLD = "precious\n" * 20


@pytest.fixture
def results(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.csv").write_text(OLD)
    return tmp_path / "out/results.csv"


def with_room_for(size):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


def assert_kept(results):
    assert results.read_text() == OLD
    assert list(results.parent.iterdir()) == [results]


@pytest.mark.parametrize("room", [0, 100, 500, 800])
def test_a_full_disk_leaves_it(results, room):
    run = bench(SMALL, "--output_path", results, **with_room_for(room))
    assert run.status == 1
    assert "cannot write --output_path" in run.text
    assert_kept(results)


@pytest.mark.parametrize(("line", "status"), [("-R cutlass_fused_moe", 0), ("# nothing", 1), ("--m 4", 1)])
def test_a_list_that_times_nothing_leaves_it(tmp_path, results, line, status):
    (tmp_path / "list.txt").write_text(line)
    assert bench("--testlist", tmp_path / "list.txt", "--output_path", results).status == status
    assert_kept(results)


def test_a_kill_leaves_it(results):
    flags = ["--device", "cpu", "--testlist", "/dev/stdin", "--output_path", results]
    with subprocess.Popen([BUILD / "scalemm-bench", *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        os.write(run.stdin.fileno(), b"-R cutlass_fused_moe\n")
        assert b"Skipping line 1" in run.stdout.readline()
        run.kill()
    assert_kept(results)


def test_a_disk_that_fills_later_leaves_whole_rows(tmp_path, results):
    (tmp_path / "list.txt").write_text(f"{SMALL}\n" * 9)
    run = bench("--testlist", tmp_path / "list.txt", "--output_path", results, **with_room_for(1500))
    rows = read_rows(results)
    assert run.status == 1
    assert 1 < len(rows) < 9
    assert all(row["repro_command"] == "" for row in rows)


def test_new_results_keep_its_links_and_permissions(tmp_path, results):
    results.chmod(0o640)
    (tmp_path / "link.csv").symlink_to(results)
    assert bench(SMALL, "--output_path", tmp_path / "link.csv").status == 0
    assert (len(read_rows(results)), results.stat().st_mode & 0o777) == (1, 0o640)
    assert list(results.parent.iterdir()) == [results]


def test_it_is_replaced_where_no_file_can_be_made_beside_it(results):
    longest_name = results.rename(results.with_name("r" * 255))
    assert bench(SMALL, "--output_path", longest_name).status == 0
    assert [row["routine"] for row in read_rows(longest_name)] == ["mm_bf16"]


def test_results_may_go_down_a_pipe():
    assert "\nmm_bf16," in bench(f"{SMALL} --output_path /dev/stdout").text
