"""NumPy and XLA run one source to the same answers, and the choice between them goes by counted work."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hostile import KINDS, Reference, hostile, well_posed
from oracle import CASES
from sklearn.datasets import load_breast_cancer
from support import EXHAUSTIVE, compilations, simulate

import jaxreg
from jaxreg import L1, L2, ElasticNet, Model, Status
from jaxreg.execution import programs

POISSON = Model(jaxreg.Poisson())
SCHEMES = {
    "pairs": {},
    "weighted": {"weights": np.arange(120) % 3},
    "frequency": {"weights": np.arange(120) % 4, "weight_kind": "frequency"},
    "strata": {"strata": np.arange(120) % 5},
    "clusters": {"clusters": np.arange(120) // 7},
    "block": {"block_length": 9},
    "bayesian": {"scheme": "bayesian"},
    "residual": {"scheme": "residual"},
    "wild": {"scheme": "wild", "clusters": np.arange(120) // 7},
}
by_default = pytest.mark.skipif("JAXREG_ENGINE" in os.environ, reason="the executor is pinned")


def on_both(function):
    results = []
    for name in ("numpy", "xla"):
        with jaxreg.engine(name):
            results.append(function())
    return results


def disagreements(name, model, seeds):
    """A status may differ only where the data are beyond what either executor promises to solve."""
    datasets = [hostile(KINDS[name], seed) for seed in seeds]
    X, y, weights = (np.stack(parts) for parts in list(zip(*datasets, strict=True))[:3])
    first, second = on_both(lambda: jaxreg.fit_many(model, X, y, weights=weights))
    for place, data in enumerate(datasets):
        one, other = first[place], second[place]
        with np.errstate(all="ignore"):
            reference = Reference(KINDS[name], model, data)
            if not reference.condition < well_posed(model, data, np.finfo(float).eps):
                continue
        if one.status != other.status:
            yield f"seed {seeds[place]}: {Status(one.status).name} and {Status(other.status).name}"
        elif one.ok and not np.isclose(one.objective, other.objective, rtol=1e-6, atol=1e-12):
            yield f"seed {seeds[place]}: objectives {one.objective} and {other.objective}"
        elif one.ok and not model.family.box:  # Under a kink the optimum need not be unique.
            gap, size = (np.abs(coef * X[place].std(0)).max() for coef in (one.coef - other.coef, one.coef))
            if gap > 2e-6 * size + 1e-9:
                yield f"seed {seeds[place]}: coefficients {gap / size:.0e} apart"


HOSTILE = [("binomial", None), ("quantile", None), ("gaussian", L1(0.02))]
HOSTILE += [(name, None) for name in KINDS if EXHAUSTIVE and name not in ("binomial", "quantile")]


@pytest.mark.parametrize(("name", "penalty"), HOSTILE)
def test_they_agree_on_hostile_data(name, penalty):
    assert list(disagreements(name, Model(KINDS[name].family, penalty), range(300 if EXHAUSTIVE else 60))) == []


@pytest.mark.parametrize("options", SCHEMES.values(), ids=SCHEMES)
def test_they_draw_the_same_resamples(options):
    with jaxreg.engine("numpy"):
        boot = jaxreg.bootstrap(Model(), *simulate("gaussian"), n_resamples=20, key=7, **options)
    responses = options.get("scheme") in ("residual", "wild")
    first, second = on_both(lambda: (boot.resample_response if responses else boot.resample_weights)(np.arange(20)))
    np.testing.assert_allclose(first, second, rtol=1e-14 if responses or "scheme" in options else 1e-15)
    assert len(np.unique(first, axis=0)) == 20


def every_verb(model, X, y, weights, offset):
    rows, groups = {"weights": weights, "offset": offset}, np.arange(len(y)) % 2
    yield jaxreg.fit(model, X, y, **rows).score(X, y, **rows)
    yield jaxreg.fit_groups(model, X, y, groups=groups, **rows).params
    yield jaxreg.bootstrap(model, X, y, n_resamples=40, **rows).interval(method="bca")
    if model.penalty is not None:
        yield jaxreg.cross_validate(model, X, y, n_alphas=5, **rows).scores
        return
    yield jaxreg.infer(model, X, y, **rows).pvalues
    yield jaxreg.infer_groups(model, X, y, groups=groups, **rows).pvalues
    if model.family.n_predictors == 1:
        yield jaxreg.scan(model, X[:, :2], y, X[:, 2:], **rows).pvalues


def read_only(name):
    X, y = simulate(name)
    offset = np.random.default_rng(0).normal(0, 0.05, (120, 3) if name == "multinomial" else 120)
    arrays = X, y, 1.0 + np.arange(120) % 3, offset
    for array in arrays:
        array.flags.writeable = False
    return arrays


@pytest.mark.parametrize(("name", "penalty"), [(name, None) for name in CASES] + [("poisson", ElasticNet(0.1))])
def test_numpy_compiles_no_solver_and_writes_to_no_input(name, penalty):
    model = Model(jaxreg.Multinomial(3) if name == "multinomial" else CASES[name].family, penalty)
    with jaxreg.engine("numpy"), compilations() as names:
        results = list(every_verb(model, *read_only(name)))
    assert all(np.isfinite(result).all() for result in results)
    # A family in jax.numpy has its elementwise terms compiled.
    assert set(names) <= (set() if model.family.portable else {"jit(_compiled)", "jit(mean_loss)", "jit(_slopes)"})


@by_default
def test_a_loop_is_compiled_once_that_pays(routes):
    X, y = simulate("poisson")
    fits = [jaxreg.fit(POISSON, X, y).params for _ in range(400)]
    taken = routes()
    switch = taken.index("batched on XLA")
    assert 50 < switch < 400
    assert taken == ["batched on NumPy"] * switch + ["batched on XLA"] * (400 - switch)
    np.testing.assert_allclose(fits[0], fits[-1], rtol=1e-8)


@by_default
def test_a_huge_job_is_compiled_at_once_and_a_modest_one_is_not(routes):
    X, y = simulate("poisson", n=4000, p=1)
    for count, executor in ((100, "NumPy"), (2200, "XLA")):
        jaxreg.bootstrap(Model(jaxreg.Tweedie()), X, y, n_resamples=count)
        assert routes()[-1] == f"batched on {executor}"


def test_jax_arrays_need_xla(routes):
    with jaxreg.engine("numpy"):
        jaxreg.fit_many(Model(), *map(jnp.asarray, simulate("gaussian", batch=(3,))))
    assert routes() == ["batched on XLA"]


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (Model(), (120, 4), ["Gram matrix"]),
        (POISSON, (120, 4), ["batched"]),
        (Model(jaxreg.Poisson(), L1(0.1)), (120, 4), ["working set"]),
        (Model(jaxreg.Poisson(), L2(0.1)), (30, 90), ["row space", "batched"]),
        (Model(jaxreg.Poisson(), bounds=(-1, 1)), (120, 4), ["fallback"]),
        (Model(), (3, 4), ["fallback"]),
    ],
)
def test_the_log_names_each_route(model, shape, expected, routes):
    with jaxreg.engine("numpy"):
        jaxreg.fit(model, *simulate("poisson", *shape))
    assert routes() == [f"{route} on NumPy" for route in expected]


def test_huber_refits_with_a_kink_go_to_the_interior_point_together(routes):
    X, y = simulate("gaussian", n=12, p=3)
    with jaxreg.engine("numpy"):
        boot = jaxreg.bootstrap(Model(jaxreg.Huber()), X, y, n_resamples=60)
        assert "interior point on NumPy" in routes()
        alone = [jaxreg.fit(Model(jaxreg.Huber()), X, y, weights=own) for own in boot.resample_weights(np.arange(60))]
    np.testing.assert_allclose(boot.fits.objective, [fit.objective for fit in alone], rtol=1e-6, atol=1e-9)


SCRIPT = """
import hashlib, jaxreg, numpy as np
rng = np.random.default_rng(0)
X, y, model = rng.normal(size=(3000, 3)), rng.poisson(2, 3000), jaxreg.Model(jaxreg.Poisson())
results = [jaxreg.fit(model, X[:100] + step, y[:100]).params for step in range(250)]
results.append(jaxreg.bootstrap(model, X, y, n_resamples=600).fits.params)
results.append(jaxreg.fit(model, X.repeat(120, 0), y.repeat(120)).params)
print(hashlib.sha256(b"".join(part.tobytes() for part in results)).hexdigest())
"""


def test_a_script_gives_the_same_bits_every_time():
    first, second = (subprocess.check_output([sys.executable, "-c", SCRIPT]) for _ in range(2))
    assert first == second
    assert len(first.strip()) == 64


def test_the_oldest_program_is_dropped_first_whatever_the_threads_do():
    with compilations() as names, mock.patch.object(programs, "MAX_KEPT", 3):
        for length in (1, 2, 3, 1, 4, 1, 3):
            programs.run(doubled, np.ones(length))
        assert len(names) == 4
        programs.run(doubled, np.ones(2))
        assert len(names) == 5
    with ThreadPoolExecutor(4) as pool, mock.patch.object(programs, "MAX_KEPT", 3):
        sums = pool.map(lambda length: programs.run(doubled, np.ones(length)), [*range(1, 7)] * 4)
        assert [np.sum(jax.device_get(each)) for each in sums] == [2, 4, 6, 8, 10, 12] * 4


def doubled(values):
    return 2 * values


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="engine must be 'numpy' or 'xla'"), jaxreg.engine("gpu"):
        pass


@by_default
def test_dropping_an_old_program_leaves_a_running_loop_compiled(routes, monkeypatch):
    X, y = simulate("poisson")
    for _ in range(300):
        jaxreg.fit(POISSON, X, y)
    monkeypatch.setattr(programs, "MAX_KEPT", 2)
    routes()
    for size in (1, 2, 3):
        programs.run(jnp.sin, np.ones(size))
        jaxreg.fit(POISSON, X, y)
    assert routes() == ["batched on XLA"] * 3


@by_default
def test_hard_data_are_compiled_sooner_and_a_collinear_path_needs_no_compiling(routes):
    X, y = load_breast_cancer(return_X_y=True)
    model = Model(jaxreg.Binomial(), L1(1e-4))
    jaxreg.path(model, X, y)
    assert set(routes()) == {"working set on NumPy"}
    for _ in range(20):  # The estimate alone would wait for 150.
        jaxreg.bootstrap(model, X, y, n_resamples=8)
        if "batched on XLA" in routes():
            return
    pytest.fail("the steps of these refits were not counted")
