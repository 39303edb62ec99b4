import importlib.metadata
import os

# Nearly all of the tests' time goes to compiling, and none of them is timed.
flags = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    os.environ.get("XLA_FLAGS", ""),
]
if importlib.metadata.version("jaxlib").startswith("0.10."):
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(flags)

import jax
import pytest

# Every test runs under JAX's strictest settings, in the worker threads too.
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def quick_path_only(monkeypatch):
    """The careful path would give the same answers, and so hide a fault in the quick one."""
    monkeypatch.setattr("jaxreg.fitting.tiles.settle", lambda tile, solution, count: solution)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
