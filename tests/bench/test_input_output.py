"""Flags, test lists and the results file."""

import re

import pytest

from .command import SAMPLE_LIST, SMALL, bench, read_rows, run_list

CLEAN = "# two cases\n--routine mm_fp4 --m 4 --n 8 --k 32 --case_tag 'a b'\n\n--routine bmm_fp8 --m 5 --n 6 --k 7\n"
UNTIDY = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace(" --", "\t--"),
    "joined lists": "\ufeff" + CLEAN.replace("\n\n", "\n\ufeff"),
    "longer than a line, with cr": ("#\r" * 40000 + CLEAN).replace("\n", "\r"),
    "equals": re.sub(r"(--\w+) ", r"\1=", CLEAN),
    "indented": CLEAN.replace("\n", "\n  \t").replace("#", "  #"),
    "no final newline": CLEAN.rstrip(),
    "trailing comments": CLEAN.replace("\n", " # it's fine\n"),
    "double quotes": CLEAN.replace("'", '"'),
    "backslash": CLEAN.replace("'a b'", r"a\ b"),
    "abbreviated": CLEAN.replace("--routine", "-R").replace("--case_tag", "--backend scalemm --case"),
    "longest line": CLEAN.replace("'a b'", "'a b'".ljust(65536 - 48)),
}


@pytest.mark.parametrize("form", UNTIDY)
def test_an_untidy_list_reads_like_a_clean_one(tmp_path, form):
    run, rows = run_list(tmp_path, UNTIDY[form])
    assert run.status == 0, run.text
    assert [[row[name] for name in ("routine", "m", "n", "k", "case_tag")] for row in rows] == [
        ["mm_fp4", "4", "8", "32", "a b"],
        ["bmm_fp8", "5", "6", "7", "None"],
    ]


BAD_FLAGS = [
    (f"{SMALL} --colour red", "unknown flag '--colour'; choose from --routine, --m,"),
    (f"{SMALL} --use_", "ambiguous flag '--use_'; choose from --use_128x4_sf_layout, --use_nvfp4"),
    (f"{SMALL} -R gemm_fp8_groupwise", "--routine is 'gemm_fp8_groupwise'; choose from gemm_fp8_nt_groupwise,"),
    (f"{SMALL} --backends cpu blas", "--backends is 'blas'; choose from scalemm, portable"),
    (f"{SMALL} --scale_major_mode", "--scale_major_mode needs a value; choose from MN, K"),
    (f"{SMALL} --out_dtype fp8_e4m3", "for mm_bf16 choose from bfloat16, float16, float32"),
    (f"{SMALL} --m 0", "--m is '0' but must be a whole number from 1 to 2147483647"),
    (f"{SMALL} --m -4", "--m is '-4'"),
    (f"{SMALL} --k 1,024", "--k is '1,024'"),
    (f"{SMALL} --n 99999999999999999999", "--n is '9999"),
    (f"{SMALL} --refcheck=no", "--refcheck takes no value"),
    (f"{SMALL} --case_tag --refcheck", "--case_tag needs a value"),
    (f"{SMALL} -xv", "'-xv' is neither a flag"),
    (f"{SMALL} -- --bias", "'--' is neither a flag"),
    (f"{SMALL} 7", "'7' is neither a flag"),
    (f"{SMALL} -R gemm_fp8_nt_groupwise --tile_size 24", "--tile_size is 24 but must be a multiple of 16"),
    (f"{SMALL} -R grouped_gemm_nt_masked --masked_m 5", "--masked_m is 5 but must be at most --m (4)"),
    (f"{SMALL} -R mm_fp4 --use_nvfp4 --use_mxfp4", "the formats conflict"),
    (f"{SMALL} --suite padding", "--suite "),
    ("--routine mm_fp4 --m 4", "--n --k did not appear"),
    ("--m 4", "--routine is required"),
    ("-R bmm_fp8 --batch_size 2000000000 --m 2000000000 --n 2000000000 --k 9", "GiB of memory"),
]


@pytest.mark.parametrize(("flags", "message"), BAD_FLAGS)
def test_a_refused_command_leaves_the_results_file(tmp_path, flags, message):
    results = tmp_path / "results.csv"
    results.write_text("precious")
    run = bench("--output_path", results, *flags.split())
    assert run.status == 2
    assert message in run.text
    assert results.read_text() == "precious"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *BAD_FLAGS,
        (f"{SMALL} --case_tag 'open", "quote is never closed"),
        (f"{SMALL} \\", "ends in a backslash"),
        (f"{SMALL}\xa0--bias", "no-break space"),
        (f"{SMALL} --testlist other.txt", "--testlist belongs on the command line"),
        pytest.param(SMALL.ljust(65537), "at most 64 KiB", id="too long"),
        pytest.param(SMALL + " -v" * 2000, "more than 1024 words", id="too many words"),
    ],
)
def test_a_bad_line_is_named_and_the_list_goes_on(tmp_path, line, message):
    run, rows = run_list(tmp_path, f"{SMALL}\r\n\r\n{line}\r\n{SMALL}")
    assert (run.status, len(rows)) == (1, 2)
    assert f"[ERROR] Error running test: {line[:50]}" in run.text
    assert re.search(rf"\[ERROR\] Error: .*list.txt, line 3: .*{re.escape(message)}", run.text)


def test_other_routines_are_skipped_with_a_note(tmp_path):
    lines = ["--routine BatchDecodeWithPagedKVCacheWrapper --page_size 16", "--top_k 8 -R=cutlass_fused_moe", SMALL]
    run, rows = run_list(tmp_path, "\n".join(lines))
    assert (run.status, len(rows)) == (0, 1)
    assert "Skipping line 2: cutlass_fused_moe" in run.text
    assert "1 done, 0 failed, 2 skipped" in run.text


@pytest.mark.parametrize(
    ("content", "message"),
    [pytest.param(CLEAN.encode("utf-16"), "save it as UTF-8", id="UTF-16"), ("", "no cases"), ("# a\n", "no cases")],
)
def test_a_list_without_readable_cases_fails(tmp_path, content, message):
    run, _ = run_list(tmp_path, content)
    assert run.status == 1
    assert message in run.text


def test_an_endless_line_is_refused_at_once():
    run = bench("--testlist /dev/zero")
    assert run.status == 1
    assert "line 1 holds a NUL byte" in run.text


def test_outer_flags_are_defaults_and_lines_do_not_leak(tmp_path):
    _, rows = run_list(tmp_path, f"{SMALL} --random_seed 7\n{SMALL}\n{SMALL}", "--random_seed 3 --limit 2")
    assert [row["random_seed"] for row in rows] == ["7", "3"]


def test_a_flag_without_effect_is_noted():
    run = bench(f"{SMALL} --batch_size 4 --autotune")
    assert run.status == 0
    assert re.findall(r"(--\w+) has no effect on mm_bf16", run.text) == ["--batch_size", "--autotune"]


def test_a_problem_too_large_is_refused_with_its_size(tmp_path, device):
    results = tmp_path / "results.csv"
    results.write_text("precious")
    run = bench("-R mm_bf16 --m 1048576 --n 1048576 --k 64 --output_path", results, device=device)
    assert run.status == 1
    assert re.search(r"needs 204\d\.\d GiB of \w+ memory, but [\d.]+ GiB is free", run.text)
    assert results.read_text() == "precious"


def test_unusable_paths_are_refused(tmp_path):
    testlist = tmp_path / "list.txt"
    testlist.write_text(SMALL)
    for words, message in [
        (("--testlist", tmp_path / "absent", "--output_path", testlist), "cannot read --testlist"),
        (("--testlist", tmp_path), "is a folder"),
        (("--testlist", testlist, "--output_path", testlist), "is the test list itself"),
        (("--testlist", testlist, "--output_path", tmp_path / "absent/results.csv"), "cannot write --output_path"),
    ]:
        run = bench("", *words)
        assert (run.status, run.timed) == (2, [])
        assert message in run.text
    assert testlist.read_text() == SMALL


def test_results_replace_the_old_file_in_flashinfers_columns(tmp_path):
    results = tmp_path / "results.csv"
    results.write_text("old\n" * 10000)
    assert bench("--refcheck --testlist", SAMPLE_LIST, "--output_path", results).status == 0
    rows = read_rows(results)
    assert [len(row) for row in rows] == [62] * 9
    assert list(rows[0])[:6] == ["routine", "median_time", "std_time", "tflops", "tb_per_sec", "backend"]
    expected = {"out_dtype": "torch.bfloat16", "refcheck": "True", "scale_major_mode": "K", "batch_size": ""}
    assert {name: rows[0][name] for name in expected} == expected


@pytest.mark.parametrize(
    ("tag", "cell"),
    [(tag, tag) for tag in ['a,"b"', "two\nlines", "größe", "#1", "a=b"]]
    + [(tag, "'" + tag) for tag in ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\tx", '=HYPERLINK("a","b")']],
)
def test_a_tag_is_quoted_and_never_a_formula(tmp_path, tag, cell):
    bench(SMALL, f"--case_tag={tag}", f"--repro_command={tag}", "--output_path", tmp_path / "results.csv")
    (row,) = read_rows(tmp_path / "results.csv")
    assert (row["case_tag"], row["repro_command"]) == (cell, cell)


def test_the_repro_command_repeats_the_case(tmp_path):
    line = '-R mm_fp4 --m 9 --n 40 --k 64 --use_mxfp4 --refcheck --random_seed 5 --case_tag "it\'s $x" --generate_repro'
    first, (row,) = run_list(tmp_path, line)
    program, flags = row["repro_command"].split(" ", 1)
    second = bench(flags, "--output_path", tmp_path / "again.csv")
    assert program == "scalemm-bench"
    assert f"To reproduce this test case, run: {row['repro_command']}\n" in second.text
    assert read_rows(tmp_path / "again.csv")[0]["case_tag"] == "it's $x"
    assert re.search("refcheck passed.*", first.text)[0] in second.text


@pytest.mark.parametrize(("flag", "tag"), [("--case_tag='a b'", "a b"), ("--case_tag '-R moe=1'", "'-R moe=1")])
def test_a_tag_with_a_space_may_follow_the_back_ends(tmp_path, flag, tag):
    run, (row,) = run_list(tmp_path, f"{SMALL} --backends scalemm {flag}")
    assert (run.status, row["case_tag"]) == (0, tag)
