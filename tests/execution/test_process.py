"""jaxreg as a guest in a process: its threads, its limits, its forks and JAX's guards."""

import contextlib
import multiprocessing
import os
import signal
import threading
import types
import warnings
from concurrent.futures import CancelledError, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg  # noqa: F401, so that its BLAS is counted from the start
import threadpoolctl

import jaxreg
from jaxreg import Model, cancellation, machine, metrics
from jaxreg.execution import blas, threads
from jaxreg.progress import progress

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2))
Y = X @ [1.0, -1.0] + RNG.normal(size=40)
EXPECTED = np.linalg.lstsq(np.c_[np.ones(40), X], Y)[0]
PATIENCE = 60  # seconds, which only a failing test waits
INHERITED = {}  # What a forked worker finds in its memory.


def blas_threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}


@pytest.mark.parametrize("in_a_block", [True, False])
@pytest.mark.parametrize("order", ["abab", "abba", "baba", "baab"])
def test_overlapping_calls_leave_blas_as_it_was(order, in_a_block):
    """Each letter enters or leaves a call, in this thread or in another."""
    calls, entered = {"a": blas.lone_blas(), "b": blas.lone_blas()}, set()

    def step(name):
        calls[name].__exit__(None, None, None) if name in entered else calls[name].__enter__()
        entered.add(name)

    with ThreadPoolExecutor(1) as other, threadpoolctl.threadpool_limits(2) if in_a_block else contextlib.nullcontext():
        before = blas_threads()
        for name in order:
            step(name) if name == "a" else other.submit(step, name).result()
        assert blas_threads() == before
        with blas.lone_blas():
            assert blas_threads() == {1}


def test_calls_in_threads_leave_the_process_as_it_was():
    long = RNG.normal(size=(3000, 3))

    def call(_):
        return repr(jaxreg.infer_many(Model(), long, long.T**2))

    call(0)
    before = blas_threads(), list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(call, range(24)))) == 1
    assert (blas_threads(), warnings.filters) == before


def print_inherited():
    return repr(INHERITED["fit"])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This platform cannot fork.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_predicts_but_is_told_to_spawn(monkeypatch):
    fit = jaxreg.fit(Model(), X, Y)
    monkeypatch.setitem(INHERITED, "fit", jax.device_put(fit))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_allclose(pool.apply_async(fit.predict, (X,)).get(PATIENCE), EXPECTED[0] + X @ EXPECTED[1:])
        for verb in (jaxreg.fit, jaxreg.bootstrap, jaxreg.infer):
            with pytest.raises(RuntimeError, match="spawn"):
                pool.apply_async(verb, (Model(jaxreg.Huber()), X, Y)).get(PATIENCE)
        for call in ((jaxreg.losses.squared, (Y, Y)), (print_inherited,)):
            with pytest.raises(RuntimeError, match="spawn"):
                pool.apply_async(*call).get(PATIENCE)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="This platform has no affinity.")
def test_threads_keep_to_the_affinity(request):
    before = os.sched_getaffinity(0)
    request.addfinalizer(lambda: os.sched_setaffinity(0, before))
    os.sched_setaffinity(0, [min(before)])
    assert machine.cores() == 1
    assert len(set(threads.walk(lambda _: threading.Event().wait(0.01) or threading.get_ident(), 12, 1, 1))) <= 2


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "1000000", "cpu.max": "250000 100000"}),
        (
            "0::/job/step",
            {"job/memory.max": "1000000", "job/step/memory.max": "max", "job/step/cpu.max": "3 1", "cpu.max": "max 1"},
        ),
        (
            "4:memory:/docker/unseen\n2:cpu,cpuacct:/job",
            {"memory/memory.limit_in_bytes": "1000000", "cpu/job/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_quota_us": "-1"}
            | {"cpu/job/cpu.cfs_period_us": "100", "cpu/cpu.cfs_period_us": "100"},
        ),
    ],
)
def test_a_containers_limits_are_read(membership, files, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_quotas", machine._quotas.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (machine.cores(), machine.memory()) == (3, 1_000_000)


def test_stderr_needs_no_isatty(monkeypatch):
    written = []
    monkeypatch.setattr("sys.stderr", types.SimpleNamespace(write=written.append))
    with progress(3):
        assert threads.walk(lambda begin: begin, 3, 1, 1) == [0, 1, 2]
    assert not written


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_does_not_wait_for_a_tile_and_cancels_it(ctrl_c):
    answered, cancelled = threading.Event(), threading.Event()

    def work(begin):
        if begin == 0:
            ctrl_c()
            if answered.wait(PATIENCE):
                with pytest.raises(CancelledError):
                    cancellation.checkpoint()
                cancelled.set()

    with pytest.raises(KeyboardInterrupt):
        threads.walk(work, 2, 1, 1)
    answered.set()
    assert cancelled.wait(PATIENCE)
    assert threads.walk(lambda begin: begin, 2, 1, 1) == [0, 1]


def test_ctrl_c_stops_the_folds_of_a_logistic_lasso(ctrl_c, monkeypatch):
    follow, answered, first, workers, finished = (
        jaxreg.fitting.paths.follow,
        threading.Event(),
        threading.Lock(),
        [],
        [],
    )

    def interrupted(lines):
        workers.append(threading.current_thread())
        if first.acquire(blocking=False):
            ctrl_c()
        answered.wait(PATIENCE)
        finished.append(follow(lines))

    monkeypatch.setattr("jaxreg.fitting.paths.follow", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jaxreg.cross_validate(Model(jaxreg.Binomial(), jaxreg.L1(1.0)), RNG.normal(size=(40, 300)), Y > 0)
    answered.set()
    for worker in workers:
        worker.join()
    assert workers
    assert not finished


@contextlib.contextmanager
def configured(**settings):
    """Change JAX's settings for every thread."""
    before = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


RIDGE = Model(penalty=jaxreg.L2(0.1))
HEALTHY = {
    "fit": lambda X, y, g: jaxreg.fit(Model(), X, y).score(X, y),
    "bounds": lambda X, y, g: jaxreg.fit(Model(bounds=(0, None)), X, y).predict(X),
    "fit_groups": lambda X, y, g: jaxreg.fit_groups(Model(), X, y, groups=g).ok,
    "infer": lambda X, y, g: jaxreg.infer(Model(), X, y, clusters=g).interval(),
    "diagnose": lambda X, y, g: jaxreg.diagnose(Model(), X, y).fit.coef,
    "scan": lambda X, y, g: jaxreg.scan(Model(), None, y, X).coef,
    "bootstrap": lambda X, y, g: jaxreg.bootstrap(Model(), X, y, n_resamples=100).se,
    "cross_validate": lambda X, y, g: jaxreg.cross_validate(RIDGE, X, y, n_alphas=3, folds=2).scores,
    "metric": lambda X, y, g: metrics.r2(y, g),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_call_sets_off_no_guard(name):
    data = jnp.asarray(X), jnp.asarray(Y), jnp.arange(40) % 4
    transfers = ("host_to_device", "device_to_host", "device_to_device")
    with configured(
        jax_debug_nans=True, jax_debug_infs=True, **{f"jax_transfer_guard_{way}": "disallow" for way in transfers}
    ):
        guarded = HEALTHY[name](*data)
    np.testing.assert_array_equal(guarded, HEALTHY[name](*data))


def test_the_guards_pass_a_gradient_and_still_watch_the_callers_code():
    X32, y = jnp.asarray(X), jnp.asarray(Y)
    with jax.debug_nans(True), jax.debug_infs(True), jax.transfer_guard("disallow"):
        gradient = jax.jit(jax.grad(lambda y: jaxreg.fit(Model(), X32, y).intercept))(y)
        with pytest.raises(FloatingPointError):
            jnp.log(y)
        with pytest.raises(RuntimeError, match="Disallowed"):
            jnp.sin(X)
    np.testing.assert_allclose(gradient, np.linalg.pinv(np.c_[np.ones(40), X])[0], atol=1e-6)


def test_a_harmless_underflow_is_no_error_under_numpys_strictest_setting():
    rng = np.random.default_rng(0)
    stamps = rng.normal(size=(200, 1))
    counts = rng.poisson(np.exp(stamps[:, 0] / 2))
    with np.errstate(all="raise"):
        ratios = jaxreg.infer(jaxreg.Model(jaxreg.Poisson()), 1.7e9 + stamps, counts).ratios()
    assert ratios[0, 0] == 0
