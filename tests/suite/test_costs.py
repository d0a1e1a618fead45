"""The cost models against committed timings, and the tools that fit them. No GPU is needed."""

import numpy as np
import pytest
from support import binding
from tools.tune import timings

from suite.test_plans import CARDS, card

fit = pytest.importorskip("tools.tune.fit", exc_type=ModuleNotFoundError)


@pytest.fixture
def h200():
    return card("H200", *CARDS["H200"])


@pytest.mark.parametrize("path", sorted(binding.ROOT.glob("tools/tune/timings/*.csv")), ids=lambda path: path.stem)
def test_hopper_plans_are_near_the_fastest_on_shapes_that_were_held_out(h200, path):
    model = fit.Model("hopper")
    _, held_out = fit.split(model, timings.read(path))
    assert fit.mean_loss(held_out, model.constants) < 1.04


def test_a_few_rows_of_fp4_get_the_quicker_family():
    losses = []
    for device, shape, microseconds in timings.read(binding.ROOT / "tools/tune/timings/h200.csv"):
        quickest = {
            launch.partition("_")[0]: time for launch, time in sorted(microseconds.items(), key=lambda x: -x[1])
        }
        if len(quickest) == 2:
            losses.append(quickest[shape.case().plan(device).kernel.partition("_")[0]] / min(quickest.values()))
    assert len(losses) > 300
    assert np.exp(np.log(losses).mean()) < 1.015  # Always streaming loses 3%, and never streaming 12%.


@pytest.mark.parametrize(("family", "prefix"), [("hopper", "hopper"), ("portable", "portable")])
def test_the_fitter_recovers_a_model_from_its_own_predictions(h200, tmp_path, family, prefix):
    model = fit.Model(family)
    truth = model.constants * np.random.default_rng(0).uniform(0.5, 2, len(model.constants))
    rows = []
    for shape in map(timings.draw_shape, range(120)):
        names = [name for name in timings.plans_to_time(shape, h200, [prefix]) if "stream" not in name]
        if names:
            times = fit.Launches(model, [(h200, shape, dict.fromkeys(names, 1))]).predict(truth) / 1e3
            rows.append((h200, shape, dict(zip(names, times, strict=True))))
    timings.write(tmp_path / "timings.csv", rows)
    fitting, held_out = fit.split(model, timings.read(tmp_path / "timings.csv"))
    fitted = fit.fit(fitting, model.constants, model.named(""))
    assert np.abs(held_out.errors(fitted)).mean() < np.abs(held_out.errors(model.constants)).mean() / 3
    assert fit.mean_loss(held_out, fitted) < 1.01

    model.path = tmp_path / "cost.c"
    model.write(fitted)
    written = [float(number) for number, _ in fit.NUMBER.findall(fit.COSTS.search(model.path.read_text())[2]) if number]
    np.testing.assert_allclose(written, fitted, rtol=0.005)


def test_a_fit_of_some_constants_keeps_the_rest(h200):
    model = fit.Model("hopper")
    free = model.named("^(fixed|SMM_LOOP_16BIT)$")
    assert free.sum() == 1 + model.named("^promoted$").sum()
    rows = [row for row in timings.read(binding.ROOT / "tools/tune/timings/h200.csv") if row.shape.family == "bf16"]
    start = model.constants * np.where(free, 2, 1)
    fitted = fit.fit(fit.Launches(model, rows[:40]), start, free)
    np.testing.assert_array_equal(fitted[~free], start[~free])
    assert fitted[free].sum() < start[free].sum()
