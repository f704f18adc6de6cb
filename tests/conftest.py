import gc
import importlib.metadata
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from seer.cli import main

pytest.register_assert_rewrite(
    "tests.torch.behaviour", "tests.torch.checks", "tests.torch.regions", "tests.torch.scope"
)

ROOT = Path(__file__).parent.parent
FAKES = ROOT / "tests" / "fakes"
SEER = [sys.executable, "-m", "seer"]
SLOWEST_FILES = ("test_workflow.py", "test_install.py", "test_training.py", "test_resuming.py")
SLOWEST_FILES += ("test_finetune.py", "test_shipped_model.py", "test_commands.py")
SLOWEST_FILES += ("test_paper_model.py",)

# The tests' nets take so few steps that compiling them costs more than running them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Its older code generator takes a third of the time. XLA aborts at a flag that it does not know.
if any(jax.version.startswith("0.10.") for jax in importlib.metadata.distributions(name="jaxlib")):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
# With PyTorch, JAX and pandas loaded, a search of all objects for garbage takes half a second.
gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    """pytest-xdist deals out files in this order. A slow one at the end would leave cores idle."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_fake_cards():
    """Their identities end alike, by which their locks are found and removed."""
    owner = os.environ["FAKE_GPU_OWNER"] = secrets.token_hex(6)
    yield
    for lock in Path("/tmp").glob(f"seer-GPU-*{owner}.lock"):
        lock.unlink()


@pytest.fixture(scope="session", autouse=True)
def no_models_of_the_user(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEER_MODELS", str(tmp_path_factory.mktemp("models")))
        yield


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and give its status, output and messages."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return subprocess.CompletedProcess(arguments, status, captured.out, captured.err)

    return run


def assert_refused(done, *words, status=2):
    assert done.returncode == status, done.stderr
    assert done.stderr.startswith("seer: error: ")
    assert done.stderr.count("\n") == 1, done.stderr
    for word in words:
        assert word in done.stderr


def fake_machine(profilers=True, **order):
    """The environment of a machine with a fake GPU; fakes/site/fake_gpu.py reads the order."""
    folders = [FAKES / "bin"] * profilers + [Path(sys.executable).parent]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, (FAKES / "site", ROOT))),
        "PATH": os.pathsep.join(map(str, folders)),
        "FAKE_GPU": json.dumps(order),
    }


def run_seer(*arguments, env=None, **settings):
    command = [*SEER, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, **settings)


def read_shard(folder, name="measurements"):
    from seer.measurement.tables.io import read_table

    return read_table(Path(folder) / f"{name}.parquet", name).frame
