"""On hostile data a fit is as accurate as the manual says or has a failure status, and no sound one is refused."""

import dataclasses
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hostile import KINDS, Data, Reference, fault, hostile
from support import EXHAUSTIVE

import jaxreg
from jaxreg import L1, L2, ElasticNet, Model

OPTIONS = {
    "lasso": {"penalty": L1(0.02)},
    "ridge": {"penalty": L2(0.02)},
    "net": {"penalty": ElasticNet(0.02)},
    "groups": {"penalty": jaxreg.GroupLasso(0.02, groups=[0, 0, 1, 1])},
    "firth": {"penalty": jaxreg.Firth()},
    "raw": {"standardize": False},
    "positive": {"bounds": (0, None)},
    "fista": {"solver": jaxreg.ProximalGradient()},
    "newton": {"solver": jaxreg.Newton()},
}
SHAPES = {"many-columns": {"n": 240, "p": 40}, "many-rows": {"n": 1200}}


def attempt(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except jaxreg.FitError as error:
        return SimpleNamespace(status=error.status, coef=np.zeros(0))


def stacked(datasets):
    return (np.stack(parts) for parts in list(zip(*datasets, strict=True))[:3])


def alone(model, datasets):
    for data in datasets:
        yield model, data, attempt(jaxreg.fit, model, data.X, data.y, weights=data.weights), 1e-8


def own_designs(model, datasets):
    X, y, weights = stacked(datasets)
    fits = jaxreg.fit_many(model, X, y, weights=weights)
    return ((model, data, fits[place], 1e-6) for place, data in enumerate(datasets))


def shared_design(model, datasets):
    """The data, and a resample of them, among enough members that they share the design."""
    for data in datasets:
        counts = np.random.default_rng(len(data.vices)).poisson(1, (20, len(data.y)))
        weights = data.weights * np.vstack([np.ones(len(data.y)), counts])
        fits = jaxreg.fit_many(model, data.X, data.y, weights=weights)
        yield from ((model, data._replace(weights=weights[place]), fits[place], 1e-6) for place in (0, 1))


def in_groups(model, datasets):
    datasets = [Data(*(part[place % 7 :] for part in data[:3]), data.vices) for place, data in enumerate(datasets)]
    X, y, weights = (np.concatenate(parts) for parts in list(zip(*datasets, strict=True))[:3])
    groups = np.repeat(np.arange(len(datasets)), [len(data.y) for data in datasets])
    fits = jaxreg.fit_groups(model, X, y, weights=weights, groups=groups)
    return ((model, data, fits[place], 1e-6) for place, data in enumerate(datasets))


def traced(model, datasets, dtype=np.float64, accuracy=1e-6):
    datasets = [Data(*(part.astype(dtype) for part in data[:3]), data.vices) for data in datasets]
    with jax.enable_x64(dtype is np.float64):
        solve = jax.jit(jax.vmap(lambda X, y, weights: jaxreg.fit(model, X, y, weights=weights)))
        fits = jax.device_get(solve(*stacked(datasets)))
    return ((model, data, fits[place], accuracy) for place, data in enumerate(datasets))


def in_float32(model, datasets):
    return traced(model, datasets, np.float32, 1e-4)


def along_a_path(model, datasets):
    alphas = np.geomspace(0.3, 0.002, 14)
    for data in datasets:
        fits = jaxreg.path(model, data.X, data.y, weights=data.weights, alphas=alphas).fits
        for place in (4, 13):
            penalty = dataclasses.replace(model.penalty, alpha=alphas[place])
            yield dataclasses.replace(model, penalty=penalty), data, fits[place], 1e-6


def long_design(model, datasets):
    """Each row is cut into many light copies, which leaves the optimum where it was. The first ten stay whole."""
    for data in datasets:
        counts = np.where(np.arange(len(data.y)) < 10, 1, 2**20 // data.X[10:].size + 1)
        X, y, weights = (np.repeat(part, counts, 0) for part in (data.X, data.y, data.weights / counts))
        yield model, data, attempt(jaxreg.fit, model, X, y, weights=weights), 1e-8


ROUTES = (alone, own_designs, shared_design, in_groups, traced, in_float32, along_a_path, long_design)
ROUTES = {route.__name__: route for route in ROUTES}


def faults(route, case, seeds):
    """`case` is a kind of family, and then any of the options and shapes, joined by plus signs."""
    name, *extras = case.split("+")
    kind = KINDS[name]
    model = Model(kind.family, **{key: value for extra in extras for key, value in OPTIONS.get(extra, {}).items()})
    shape = {key: value for extra in extras for key, value in SHAPES.get(extra, {}).items()}
    datasets = [hostile(kind, seed, **shape) for seed in seeds]
    if "firth" in extras:  # its weights are numbers of trials
        datasets = [data._replace(weights=np.ceil(data.weights)) for data in datasets]
    results = list(ROUTES[route](model, datasets))
    for place, (own, data, fit, accuracy) in enumerate(results):
        if found := fault(kind, own, data, fit, accuracy):
            yield f"seed {seeds[place * len(seeds) // len(results)]} {data.vices}: {found}"


# Each is a route, a case, and how many datasets it gets by default. On request, each gets twenty times as many.
QUICK = [
    *(("alone", name, 25) for name in KINDS),
    *(("alone", case, 25) for case in ("gaussian+lasso", "binomial+lasso+raw", "binomial+firth", "poisson+positive")),
    ("own_designs", "binomial", 50),
    ("own_designs", "gaussian+lasso", 50),
    ("shared_design", "poisson", 15),
    ("shared_design", "gaussian+lasso", 15),
    ("in_groups", "gaussian", 50),
    ("in_float32", "binomial", 50),
    ("along_a_path", "gaussian+lasso", 25),
    ("along_a_path", "binomial+net", 15),
]
PENALISED = ("gaussian", "binomial", "poisson", "gamma", "custom")
SLOW = [
    *((route, name, 10) for route in ("own_designs", "shared_design", "traced", "in_float32") for name in KINDS),
    *(
        (route, f"{name}+{option}", 5)
        for route in ("alone", "own_designs")
        for name in PENALISED
        for option in ("lasso", "ridge", "net+raw", "groups", "positive")
    ),
    *(("in_groups", name, 10) for name in ("binomial", "poisson", "quantile")),
    *(("along_a_path", case, 10) for case in ("gaussian+ridge", "binomial+ridge", "poisson+lasso")),
    *(
        ("alone", case, 5)
        for case in ("quantile+lasso", "huber-fixed+net+raw", "multinomial+lasso", "binomial+fista", "gaussian+newton")
    ),
    *(("shared_design", f"{case}+many-columns", 2) for case in ("binomial", "gaussian+lasso", "binomial+lasso")),
    *((route, "quantile+many-rows", 2) for route in ("alone", "shared_design")),
    *(("long_design", name, 1) for name in ("gaussian", "binomial", "poisson")),
]


@pytest.mark.timeout(1200 if EXHAUSTIVE else 300)
@pytest.mark.parametrize(("route", "case", "count"), QUICK + SLOW * EXHAUSTIVE)
def test_hostile_data(route, case, count):
    assert list(faults(route, case, range(count * (20 if EXHAUSTIVE else 1)))) == []


def clean(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 5))
    return X, rng.logistic(size=200) < X @ [0.8, -0.5, 0.3, 0, 0]


def test_a_far_out_row_does_not_end_a_fit_early():
    X, y = clean(18)
    X[0, :2] = 99999
    np.testing.assert_allclose(jaxreg.fit(Model(jaxreg.Binomial()), X, y).coef[:2], [0.98387, -0.19324], atol=1e-5)


@pytest.mark.parametrize("name", ["binomial", "poisson"])
def test_nor_a_batch_nor_a_scan(name):
    kind, model, datasets = KINDS[name], Model(KINDS[name].family), []
    for X, y in map(clean, range(20)):
        X[0, :2] = 999999
        datasets.append(Data(X, 1.0 * y, np.ones(200), ()))
    for _, data, fit, accuracy in own_designs(model, datasets):
        assert fit.ok
        assert fault(kind, model, data, fit, accuracy) is None
        scanned = jaxreg.scan(model, data.X[:, 1:], data.y, data.X[:, :1], test="wald")
        assert scanned.coef[0] == pytest.approx(fit.coef[0], rel=1e-5)


@pytest.mark.parametrize("name", ["binomial", "quantile", "huber"])
def test_one_heavy_weight_is_an_ordinary_fit(name):
    X, y = clean(1)
    y = 1.0 * y if name == "binomial" else X[:, 0] + np.random.default_rng(1).normal(size=200)
    data, model = Data(X, y, np.append(1e9, np.ones(199)), ()), Model(KINDS[name].family)
    assert fault(KINDS[name], model, data, jaxreg.fit(model, X, y, weights=data.weights), 1e-8) is None


def test_a_lasso_on_near_copies():
    model, datasets = Model(penalty=L1(0.01)), []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(60, 4)), rng.normal(size=60)
        X[:, 1], y[:2] = X[:, 0] + 1e-5 * X[:, 1], 1e6
        datasets.append(Data(X, y, np.ones(60), ()))
    for _, data, fit, accuracy in alone(model, datasets):
        reference = Reference(KINDS["gaussian"], model, data)
        assert fit.status == jaxreg.Status.OK
        assert reference.error(fit.params[None], reference.solve(fit.params[None]), 0.0) <= accuracy
