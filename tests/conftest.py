import contextlib
import importlib.metadata
import logging
import os
import re

# JAXREG_ENGINE=xla runs every test on the compiled executor, as users get it. Otherwise nearly all of the tests' time
# would go to optimising programs that run once.
ENGINE = os.environ.get("JAXREG_ENGINE")
flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if importlib.metadata.version("jaxlib").startswith("0.10."):
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*([] if ENGINE else flags), os.environ.get("XLA_FLAGS", "")])
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share any GPU

import jax
import pytest

import jaxreg
from jaxreg import backend
from jaxreg.execution import programs

# Every test runs under JAX's strictest settings, in the worker threads too.
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def executor():
    """Earlier tests must not decide which executor runs."""
    programs.savings.clear()
    with jaxreg.engine(ENGINE) if ENGINE else contextlib.nullcontext():
        yield


@pytest.fixture
def routes(caplog):
    """A function that lists the routes that were logged since it was last called, like "batched on NumPy"."""
    caplog.set_level(logging.DEBUG, "jaxreg")

    def taken():
        messages = [record.getMessage().split(":")[0] for record in caplog.records if record.name == "jaxreg"]
        caplog.clear()
        return messages

    return taken


@pytest.fixture
def without_fallback(routes, caplog):
    """The fallback would give the same answers, and so hide a fault in the batched route."""
    yield
    assert not [record.message for record in caplog.get_records("call") if re.match("fallback.* of", record.message)]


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
