"""The `device` fixture, the `gpu` marker, and an early end to a session whose GPU has failed."""

import os
import threading

import pytest
import torch
from support import gpu

# Long enough for a test that compiles or starts processes on a busy machine.
GPU_TEST_SECONDS = 120


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
    else:
        gpu.open_failure_log(config)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The name of a torch device."""
    return request.param


def pytest_runtest_setup(item):
    if failure := gpu.logged_failures():
        item.session.shouldstop = failure
        pytest.skip("the GPU failed in another test")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not item.get_closest_marker("gpu"):
        return (yield)
    watchdog = threading.Timer(GPU_TEST_SECONDS, gpu.abandon, [f"no end after {GPU_TEST_SECONDS} s"])
    watchdog.start()
    try:
        return (yield)
    finally:
        try:
            gpu.synchronize(os.environ["PYTEST_CURRENT_TEST"])
        finally:
            watchdog.cancel()
            item.session.shouldstop = item.session.shouldstop or gpu.logged_failures()


def pytest_terminal_summary(terminalreporter):
    if failure := gpu.logged_failures():
        terminalreporter.section("the GPU failed", red=True)
        terminalreporter.write(failure)
