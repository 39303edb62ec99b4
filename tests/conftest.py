import jax
import pytest

# Every test runs under JAX's strictest settings, in the worker threads too.
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
