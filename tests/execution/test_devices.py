import functools
import pickle
import re
import socket
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from programs.verbs import COUNTS, POISSON, VERBS, X, world

import jaxreg
from jaxreg import Model, Status, backend
from jaxreg.execution import blas

PROGRAM = Path(__file__).parent / "programs" / "on_devices.py"


@functools.cache
def on_one_device(name):
    return VERBS[name](X)


def start(*arguments):
    return subprocess.Popen([sys.executable, PROGRAM, *map(str, arguments)], stderr=subprocess.PIPE, text=True)


def finish(processes):
    try:
        return [(process.communicate(timeout=240)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def close(got, expected, tol=3e-6):
    np.testing.assert_allclose(got, expected, rtol=tol, atol=tol)


def test_four_devices_agree_with_one(tmp_path):
    ((errors, code),) = finish([start(tmp_path / "out", " ".join(VERBS))])
    assert code == 0, errors
    results, used = pickle.loads((tmp_path / "out").read_bytes())
    assert np.mean(np.equal(used, 4)) > 0.8
    for name in VERBS:
        close(results[name], on_one_device(name))
    close(results["traced"], on_one_device("bootstrap"))
    for name in ("placed", "in a mesh", "traced in a mesh", "explicit", "on one other"):
        close(results[name], on_one_device("bootstrap"), 1e-4)
    with jax.enable_x64(True):
        expected = jax.grad(lambda X: (jnp.linalg.lstsq(X - X.mean(0, keepdims=True), COUNTS[:3].T)[0] ** 2).sum())(
            X[...]
        )
        close(results["gradient"], expected)


def test_two_processes_share_the_work(tmp_path):
    port, names = free_port(), ["bootstrap", "infer_groups", "bias_variance"]
    for errors, code in finish([start(tmp_path / str(rank), " ".join(names), port, rank) for rank in (0, 1)]):
        assert code == 0, errors
    for rank in (0, 1):
        results, _ = pickle.loads((tmp_path / str(rank)).read_bytes())
        assert results["tiles"] == (4, 2)[rank]  # They share 5 tiles, and the first also fits the full data.
        assert "different calls" in results["unlike data"]
        assert "only here" in results["one fails"]
        for name in names:
            close(results[name], on_one_device(name))


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_the_other_ends_with_an_error(victim, tmp_path):
    port = free_port()
    ends = finish([start(tmp_path / "out", "die", port, rank, victim) for rank in (0, 1)])
    assert ends[victim][1] == 9
    assert ends[1 - victim][1] not in (0, 9)
    assert ends[1 - victim][0]


OTHER_VERBS = {
    "fit": lambda X: jaxreg.fit(POISSON, X, COUNTS[0]).params,
    "infer": lambda X: jaxreg.infer(POISSON, X, COUNTS[0]).pvalues,
    "diagnose": lambda X: jaxreg.diagnose(POISSON, X, COUNTS[0]).cooks_distance,
}


@pytest.mark.parametrize("name", [*VERBS, *OTHER_VERBS])
def test_every_verb_lowers_for_cuda_and_tpu(name, pretend):
    pretend(backend.accelerator("tpu", 2**34))
    exported = jax.export.export(jax.jit((VERBS | OTHER_VERBS)[name]), platforms=("cuda", "tpu"))
    text = exported(jax.ShapeDtypeStruct(X.shape, np.float32)).mlir_module()
    assert "stablehlo.dot_general" in text
    assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)|f64", text)


@pytest.mark.parametrize("name", ["infer_many", "bootstrap", "scan", "cross_validate"])
def test_without_float64_numpy_data_get_float32(name, pretend):
    expected = on_one_device(name)
    pretend(backend.accelerator("tpu", 2**34))
    got = VERBS[name](X)
    assert isinstance(got, np.ndarray)
    assert got.dtype == np.float32
    close(got, expected, 2e-4)


def test_without_float64_the_precision_status_holds(pretend):
    pretend(backend.accelerator("tpu", 2**34))
    close_columns = np.column_stack([X[:, 0], X[:, 0] + 2e-5 * X[:, 1]])
    assert (jaxreg.fit_many(Model(), close_columns, COUNTS[:2]).status == Status.ILL_CONDITIONED).all()
    for x, Y, name in ((1.7e9 + 10 * np.arange(40), COUNTS, "X column 0"), (X, COUNTS + 1e8, "y")):
        with pytest.raises(ValueError, match=f"{name} varies too little"):
            jaxreg.fit_many(Model(), x, Y)
    assert jaxreg.fit_many(Model(), 2000.0 + np.arange(40) % 3, COUNTS[:2]).ok.all()


def test_a_memmap_streams_through(tmp_path, pretend):
    pretend(max_tile=128, tile_bytes=2**20, threads=2)
    rng = np.random.default_rng(0)
    np.save(tmp_path / "y.npy", rng.standard_normal((10_000, 1000), np.float32))
    x, Y = rng.normal(size=1000), np.load(tmp_path / "y.npy", mmap_mode="r")
    close(jaxreg.fit_many(Model(), x, Y).coef[:, 0], np.polyfit(x, Y.T, 1)[0])
    tracemalloc.start()
    jaxreg.fit_many(Model(), x, Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Y.nbytes / 2


WIDE, DEGREE_20 = np.zeros((100, 50)), Model(features=jaxreg.Polynomial(20))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxreg.bootstrap(Model(), WIDE, WIDE[:, 0], n_resamples=10**9), r"1,000,000,000 fits .* [\d,]+ GB"),
        (lambda: jaxreg.fit_many(Model(), WIDE, np.broadcast_to(0.0, (10**9, 100))), "1,000,000,000 fits"),
        (lambda: jaxreg.infer_many(Model(), WIDE, np.broadcast_to(0.0, (10**9, 100))), "1,000,000,000 fits"),
        (lambda: jaxreg.bias_variance(Model(), world, [0], [0], noise=1, n_replicates=2 * 10**9), "2,000,000,000 fits"),
        (lambda: jaxreg.path(Model(penalty=jaxreg.L1(1.0)), WIDE, WIDE[:, 0], n_alphas=10**9), "1,000,000,000 fits"),
        (lambda: jaxreg.scan(Model(), X, X[:, 0], np.broadcast_to(0, (40, 10**9))), "1,000,000,000 fits"),
        (lambda: jaxreg.bootstrap(DEGREE_20, WIDE, WIDE[:, 0]), "161,884,603,662,657,875 features"),
        (lambda: jaxreg.cross_validate(Model(), WIDE, WIDE[:, 0], degrees=[1, 20]), "161,884,603,662,657,875 features"),
        (lambda: jaxreg.fit_many(Model(), X, COUNTS, mesh=4), "mesh must be"),
    ],
)
def test_what_cannot_fit_is_refused(call, message, monkeypatch):
    monkeypatch.setattr(backend, "HOST_MEMORY", 2**36)
    with pytest.raises(ValueError, match=message):
        call()


def test_blas_keeps_to_one_thread_until_its_last_caller_ends():
    def counts():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    first, second = blas.lone_blas(), blas.lone_blas()
    with threadpoolctl.threadpool_limits(2, "blas"):
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert counts() == {1}
        assert counts() == {2}


def test_calls_from_several_threads():
    names = ["fit_many", "bootstrap", "infer_many", "scan"] * 3
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda name: VERBS[name](X), names))
    for name, result in zip(names, results, strict=True):
        np.testing.assert_allclose(result, on_one_device(name), rtol=1e-12)
    assert jnp.ones(1).dtype == np.float32
