"""Routines, back ends, the reference check and the suites."""

import re

import pytest
import torch

from .command import SAMPLE_LIST, SMALL, bench, read_rows, run_list

VARIANTS = [
    "gemm_fp8_nt_groupwise",
    "gemm_fp8_nt_groupwise --scale_major_mode K --out_dtype float16 --input_dtype fp8_e5m2 --no_cuda_graph",
    "gemm_fp8_nt_groupwise --tile_size 64",
    "group_gemm_fp8_nt_groupwise --group_size 3",
    "group_gemm_fp8_nt_groupwise --group_size 3 --scale_major_mode K --tile_size 256",
    "bmm_fp8 --batch_size 3 --mat2_dtype fp8_e5m2",
    "mm_fp4",
    "mm_fp4 --use_nvfp4 --use_128x4_sf_layout",
    "mm_fp4 --use_mxfp4",
    "grouped_gemm_nt_masked --group_size 2 --masked_m 5",
    "grouped_gemm_nt_masked --group_size 2 --input_dtype fp8_e4m3",
    "mm_mxfp8",
    "mm_bf16 --bias --out_dtype float32",
    "mm_bf16 --row_major_b --uniform",
    "matmul_gelu",
    "matmul_gelu --input_dtype bfloat16",
    "matmul_fp8",
    "weight_only",
    "weight_only --input_dtype float16",
    "weight_only --plain_weights",
    *(f"weight_only --weight_format {name}" for name in ("mxfp4", "mxfp8", "fp8_row", "fp8_128x128")),
]


@pytest.mark.parametrize("shape", ["--m 36 --n 256 --k 384", "--m 131 --n 37 --k 333"])
def test_every_routine_passes_its_check(tmp_path, device, shape):
    run, rows = run_list(tmp_path, "\n".join(f"-R {each}" for each in VARIANTS), f"{shape} --refcheck", device=device)
    assert run.status == 0, run.text
    assert f"Running on the {'CPU' if device == 'cpu' else 'GPU'}" in run.text
    assert run.text.count("refcheck passed for scalemm on all") == len(VARIANTS)
    assert len(re.findall(r"cosine 0\.9\d+ > 0\.99", run.text)) == 1
    assert len(re.findall(r"cosine 0\.9\d+ > 0\.97", run.text)) == 3
    assert [row["routine"] for row in rows] == [each.split()[0] for each in VARIANTS]


@pytest.mark.parametrize(
    ("flags", "flops", "size"),
    [
        ("gemm_fp8_nt_groupwise", 2 * 4 * 8 * 32, 4 * 32 + 8 * 32 + 4 * 8 * 2),
        ("group_gemm_fp8_nt_groupwise --group_size 3", 3 * 2048, 3 * 448),
        ("bmm_fp8 --batch_size 5", 5 * 2048, 5 * 448),
        ("mm_fp4", 2048, 64 + 128 + 64),
        ("grouped_gemm_nt_masked --group_size 3 --masked_m 1", 3 * 512, 3 * (16 + 128 + 16)),
        ("matmul_fp8", 2048, 256 + 512 + 64),
        ("weight_only", 2048, 256 + 128 + 64),
        ("weight_only --weight_format fp8_row", 2048, 256 + 256 + 64),
    ],
)
def test_rates_count_the_whole_problem(tmp_path, flags, flops, size):
    _, (row,) = run_list(tmp_path, f"-R {flags} --m 4 --n 8 --k 32")
    per_rate = 1e9 * float(row["median_time"])
    assert float(row["tflops"]) * per_rate == pytest.approx(flops, rel=1e-5)
    assert float(row["tb_per_sec"]) * per_rate == pytest.approx(size, rel=1e-5)


def test_a_layer_of_experts_runs_beside_its_baseline(tmp_path, device):
    formats = ["nvfp4", "mxfp4 --input_dtype fp8_e4m3", "fp8_128x128 --input_dtype fp8_e4m3", "fp8_row --skew 900"]
    lines = "\n".join(f"-R moe --weight_format {each}" for each in formats)
    run, rows = run_list(tmp_path, lines, "--m 40 --n 128 --k 256 --group_size 6 --top_k 2 --refcheck", device=device)
    assert run.status == 0, run.text
    assert run.text.count("refcheck passed") == len(rows) == 8
    assert [(row["backend"], row["top_k"]) for row in rows[:2]] == [("scalemm", "2"), ("scalemm-bf16", "2")]
    assert float(rows[0]["tflops"]) * 1e9 * float(rows[0]["median_time"]) == pytest.approx(6 * 80 * 128 * 256, rel=1e-5)
    busiest = [int(count) for count in re.findall(r"and at most (\d+)", run.text)]
    assert busiest[0] < busiest[-1]
    assert "--top_k is 2 but must be at most --group_size (1)" in bench("-R moe --m 1 --n 8 --k 32 --top_k 2").text


@pytest.mark.gpu
@pytest.mark.parametrize("routine", ["weight_only", "moe --group_size 4 --top_k 2"])
def test_weights_are_packed_as_a_layer_packs_them(routine):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has packed layouts")
    flags = f"-R {routine} --m 200 --n 256 --k 512 --refcheck -vv"
    runs = [bench(f"{flags} {more}", device="cuda") for more in ("", "--plain_weights")]
    assert [run.status for run in runs] == [0, 0], runs[0].text + runs[1].text
    assert ["Packed B into" in run.text for run in runs] == [True, False]


def faulty(flags, index, bits):
    return bench(
        flags, program="scalemm-bench-faulty", environment={"FAULT_INDEX": str(index), "FAULT_BITS": hex(bits)}
    )


@pytest.mark.parametrize("bits", [0x0008, 0x8000, 0x4000])
def test_one_wrong_element_fails_the_case(bits):
    run = faulty(f"{SMALL} --uniform --refcheck", 2 * 8 + 5, bits)
    assert (run.status, run.timed) == (1, [])
    assert "1 wrong among all 32 elements; group 0, row 2, column 5" in run.text


@pytest.mark.parametrize(("group", "row", "column"), [(0, 0, 0), (0, 299, 0), (5, 0, 699), (5, 299, 699)])
def test_a_sample_includes_the_edges(group, row, column):
    flags = "-R bmm_fp8 --batch_size 6 --m 300 --n 700 --k 16 --uniform --refcheck"
    run = faulty(flags, (group * 300 + row) * 700 + column, 0x8000)
    assert run.status == 1
    assert "1 wrong among 64 of 300 rows by 128 of 700 columns in 4 of 6 groups" in run.text
    assert f"group {group}, row {row}, column {column} " in run.text


def test_an_allowed_mismatch_is_reported_and_timed():
    run = faulty(f"{SMALL} --refcheck --allow_output_mismatch", 0, 0x4000)
    assert (run.status, run.timed) == (0, ["scalemm"])
    assert "[ERROR] Output tensor mismatch from backend scalemm" in run.text


def test_back_ends_that_cannot_run_are_skipped_with_a_reason():
    run = bench("-R bmm_fp8 --m 4 --n 8 --k 16 --backends cudnn cublas trtllm cutlass portable cpu")
    assert (run.status, run.timed) == (0, ["scalemm", "cpu"])
    assert re.findall(r"Skipping back end (\w+): \w", run.text) == ["portable", "cublas", "cudnn", "cutlass", "trtllm"]


@pytest.mark.gpu
def test_our_back_ends_agree_on_a_gpu():
    run = bench("--refcheck --backends portable cpu --limit 2 --testlist", SAMPLE_LIST, device="cuda")
    assert (run.status, run.timed) == (0, ["scalemm", "portable", "cpu"] * 2), run.text


def require_back_end(name):
    if reason := re.search(rf"{name} +absent.*", bench("--info").text):
        pytest.skip(reason[0])


@pytest.mark.gpu
def test_cublas_is_right_and_says_what_it_ran():
    require_back_end("cublas")
    run = bench("--refcheck --backends cublas --testlist", SAMPLE_LIST, device="cuda")
    assert run.status == 0, run.text
    assert {"cublas", "cublas-bf16"} <= set(run.timed)
    assert "cublas-bf16 is cuBLASLt on operands that were expanded to bf16" in run.text


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_row", "fp8_128x128"])
def test_cublas_gets_the_same_weights_as_bf16(format):
    require_back_end("cublas")
    flags = f"-R weight_only --weight_format {format} --m 16 --n 256 --k 512 --refcheck --backends cublas"
    run = bench(flags, device="cuda")
    assert (run.status, run.timed) == (0, ["scalemm", "cublas-bf16"]), run.text


@pytest.mark.gpu
def test_cudnn_is_right():
    require_back_end("cudnn")
    run = bench("-R bmm_fp8 --batch_size 2 --m 48 --n 80 --k 64 --refcheck --backends cudnn", device="cuda")
    assert (run.status, run.timed) == (0, ["scalemm", "cudnn"]), run.text


def test_a_suite_ends_in_a_table(tmp_path, device):
    run = bench("--suite skinny-gelu --limit 2 --output_path", tmp_path / "results.csv", device=device)
    assert run.status == 0, run.text
    assert "Shape 2 of 2" in run.text
    assert re.findall(r"^ +1 +(\d+) +(\d+) +(\d+) +pass ", run.text, re.MULTILINE) == [
        ("1024", "64", "512"),
        ("1024", "64", "1024"),
    ]
    assert run.text.endswith("2 of 2 shapes passed\n")


def test_a_suites_means_follow_from_its_times(tmp_path, device):
    run = bench("--suite padding --limit 1 --output_path", tmp_path / "results.csv", device=device)
    times = {(row["routine"], row["backend"]): float(row["median_time"]) for row in read_rows(tmp_path / "results.csv")}
    baseline = times.get(("mm_bf16", "cublas"), times["mm_bf16", "scalemm"])
    means = re.search(r"Speed-up of FP8.*mean (\S+), geometric mean (\S+), median (\S+)", run.text).groups()
    assert [float(each) for each in means] == pytest.approx([baseline / times["matmul_fp8", "scalemm"]] * 3, abs=1e-3)


def test_a_suite_reports_a_wrong_shape():
    run = faulty("--suite deepseek --limit 1", 0, 0x4000)
    assert run.status == 1
    assert re.search(r"16 +4096 +7168 +FAIL", run.text)
    assert run.text.endswith("0 of 1 shapes passed\n")


def test_info_lists_devices_and_back_ends():
    run = bench("--info")
    assert run.status == 0
    assert re.search(r"Devices:\n +cpu .*Back ends:\n +scalemm.*portable.*cpu.*cublas.*cudnn", run.text, re.DOTALL)


def test_a_kernel_can_be_forced_and_explained():
    assert "scalemm plan: reference" in bench(f"{SMALL} --kernel reference --explain").text
    run = bench(f"{SMALL} --kernel no_such")
    assert (run.status, run.timed) == (1, [])
    assert "no_such" in run.text


def test_without_a_gpu_the_cpu_is_used_only_if_allowed():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert re.search("Running on the CPU.*no GPU is usable", bench(SMALL, device="auto", environment=hidden).text)
    run = bench(SMALL, device="cuda", environment=hidden)
    assert (run.status, run.timed) == (1, [])
