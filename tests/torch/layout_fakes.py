"""Made-up times in which channels-last wins, and the kernels of group_norm.cu on the host."""

from types import SimpleNamespace

import pytest

from seer.cuda import nvrtc
from seer.prediction.layouts import Cost
from seer.torch.layouts import engines, norms, trials


@pytest.fixture
def device(fake):
    return "cpu"


@pytest.fixture
def kernels():
    """Regions are above the dispatcher, and the extension takes long to build."""
    return "python"


@pytest.fixture
def clock(device, monkeypatch):
    """Trials run for real, and are checked, but their times come from `us`.

    That maps a word in a trial's description to its times in both layouts. The first word that fits
    counts. `timed` lists the descriptions, and `host_us` is like `us` for the host.
    """
    clock = SimpleNamespace(timed=[], host_us={"": (1, 1)})
    clock.us = {"conversion": (100, 100), "conv": (4000, 2000), "": (100, 100)}
    run, sides = trials.Timer._run, []

    def counted_run(timer, trial, layer):
        clock.timed.append(trial.description)
        sides[:] = 0, 1
        return run(timer, trial, layer)

    def measure(runs):
        side, description = sides.pop(0), clock.timed[-1]
        tables = clock.us, clock.host_us
        times = [next(us for word, us in table.items() if word in description) for table in tables]
        return Cost(*(float(us[side]) for us in times)), True

    monkeypatch.setattr(trials, "gpu_index", lambda where: 0 if where.type == device else None)
    monkeypatch.setattr(trials.Timer, "_run", counted_run)
    monkeypatch.setattr(trials, "measure", measure)
    monkeypatch.setattr(engines, "PROMISING_SHARE", 0)  # No model predicts these times.
    return clock


@pytest.fixture
def norm_kernels(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(
            norms, "load_kernels", lambda source, _: nvrtc.load(source, 0, (9, 0), 13)
        )
