import collections
import importlib.metadata
import logging
import os

# Nearly all of the tests' time goes to compiling, and none of them is timed.
flags = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    os.environ.get("XLA_FLAGS", ""),
]
QUICK_TO_COMPILE = importlib.metadata.version("jaxlib").startswith("0.10.")
if QUICK_TO_COMPILE:
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share any GPU
os.environ["XLA_FLAGS"] = " ".join(flags)

import jax
import pytest

from jaxreg import backend
from jaxreg.execution import programs

# Every test runs under JAX's strictest settings, in the worker threads too.
jax.config.update("jax_numpy_rank_promotion", "raise")

SOLVER_TESTS = "classifiers derivatives descent families fit_many hard_cases models penalties robust transforms"


def pytest_collection_modifyitems(config, items):
    """Later versions of JAX have no such flag, and compile half as fast. So by default they get a sample."""
    if QUICK_TO_COMPILE or os.environ.get("JAXREG_EXHAUSTIVE") or config.args != ["tests"]:
        return
    seen, kept = collections.Counter(), []
    for item in items:
        name = item.path.stem.removeprefix("test_")
        group, stride = (name, 4) if name in SOLVER_TESTS.split() else ((name, item.originalname), 2)
        if seen[group] % stride == 0 or name == "reference":
            kept.append(item)
        seen[group] += 1
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.fixture
def quick_path_only(caplog):
    """The careful path would give the same answers, and so hide a fault in the quick one."""
    caplog.set_level(logging.DEBUG, "jaxreg")
    yield
    assert not [record.message for record in caplog.get_records("call") if record.message.startswith("fallback")]


@pytest.fixture(autouse=True)
def new_process():
    """Earlier tests must not decide which executor runs."""
    programs.savings.clear()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def pretend(monkeypatch):
    """A function that changes what the backend is taken to be."""

    def change(like=None, **changes):
        changed = (like or backend.current())._replace(**changes)
        monkeypatch.setattr(backend, "_of", lambda device: changed)

    return change
