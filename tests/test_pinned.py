"""Answers and statuses of every verb, family and route, as they once were. A change of engine must keep them.

These show that nothing moved, and other tests that it is right. Only public names are used. After a deliberate change
of a result, `python tests/test_pinned.py [names]` writes the figures again.
"""

import json
import sys
import zlib
from pathlib import Path

import conftest  # noqa: F401  (its XLA flags, when this file is run as a script)
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg as jr
from jaxreg import Model

PINS = Path(__file__).with_name("pinned.json")
ONE, BATCH, SINGLE_PRECISION = 1e-8, 1e-6, 1e-4  # the accuracies of docs/conventions.md
DIRECT = ("params", "limit", "objective", "predictions", "weights", "responses")
AMPLIFIED = 50  # Any other figure is a function of the coefficients, which may magnify their error.
CASES = {}


def design(n, p, seed=0):
    """Columns of variance 1, and a linear predictor between -1 and 1."""
    X = np.random.RandomState(seed).uniform(-(3**0.5), 3**0.5, (n, p))
    return X, X[:, :3] @ [0.3, -0.18, 0.09]


def responses(eta, seed=1):
    """One of each kind. NumPy keeps the streams of `RandomState` fixed from version to version."""
    rng, mean = np.random.RandomState(seed), 3 + 2 * eta
    return {
        "real": 3 * eta + rng.standard_t(5, eta.shape),
        "binary": 1.0 * (rng.random_sample(eta.shape) < 0.4 + 0.35 * eta),
        "count": 1.0 * rng.poisson(mean),
        "spread": 1.0 * rng.poisson(rng.gamma(2, mean / 2)),
        "amount": rng.gamma(12, mean / 12),
        "claims": rng.gamma(rng.poisson(mean / 2), 2),
        "label": np.digitize(2 * eta + rng.logistic(size=eta.shape), [-0.7, 0.7]),
    }


# Most cases have one shape, so that they share compiled programs.
N = 120
X, ETA = design(N, 4)
Y, MANY = responses(ETA), responses(np.tile(ETA, (6, 1)), 2)
WEIGHTS, OFFSET, CLUSTERS = np.arange(N) % 7 / 3, np.cos(np.arange(N)) / 5, np.arange(N) // 6
GROUPS = np.random.RandomState(3).permutation(np.repeat(np.arange(5), [22, 26, 30, 3, 39]))
COLLINEAR = np.column_stack([X[:, :3], X[:, 0] - X[:, 1]])
RARE = np.column_stack([X[:, :3], np.isin(np.arange(N), [*np.flatnonzero(Y["binary"])[:5], Y["binary"].argmin()])])
LOGISTIC, POISSON, LASSO = Model(jr.Binomial()), Model(jr.Poisson()), Model(penalty=jr.L1(0.1))


def case(name, accuracy, function, *arguments, **options):
    assert name not in CASES
    CASES[name] = accuracy, lambda: function(*arguments, **options)


def pinned(accuracy):
    return lambda function: case(function.__name__.replace("_", "-"), accuracy, function)


def of_fit(fit, **others):
    figures = {"params": fit.params, "objective": fit.objective, "status": fit.status, "zeros": fit.coef == 0}
    return figures | ({} if np.all(fit.identified) else {"identified": fit.identified}) | others


def fit(model, X, y, **options):
    try:
        return of_fit(jr.fit(model, X, y, **options))
    except jr.FitError as error:
        return {"status": int(error.status)}


def fit_new(model, kind, n, p):
    X, eta = design(n, p)
    return fit(model, X, responses(eta)[kind])


for name, model, kind in [
    ("gaussian", Model(), "real"),
    ("gaussian-log", Model(jr.Gaussian("log")), "amount"),
    ("logit", LOGISTIC, "binary"),
    ("probit", Model(jr.Binomial("probit")), "binary"),
    ("cloglog", Model(jr.Binomial("cloglog")), "binary"),
    ("poisson-sqrt", Model(jr.Poisson("sqrt")), "count"),
    ("gamma-inverse", Model(jr.Gamma("inverse")), "amount"),
    ("inverse-gaussian", Model(jr.InverseGaussian()), "amount"),
    ("tweedie-ridge", Model(jr.Tweedie(1.4), jr.L2(0.1), standardize=False), "claims"),
    ("multinomial", Model(jr.Multinomial()), "label"),
    ("quantile", Model(jr.Quantile(0.7)), "real"),
    ("quantile-lasso", Model(jr.Quantile(), jr.L1(0.05)), "real"),
    ("smooth-quantile", Model(jr.SmoothQuantile(0.3, 0.2)), "real"),
    ("huber", Model(jr.Huber()), "real"),
    ("custom", Model(jr.Custom(lambda eta, y: jnp.logaddexp(eta - y, y - eta))), "real"),
    ("exponential-family", Model(jr.ExponentialFamily(jnp.exp), intercept=False), "count"),
    ("lasso", Model(penalty=jr.L1(0.3, factor=[0, 1, 1, 2])), "real"),
    ("non-negative", Model(bounds=(0, None)), "real"),
    ("working-set", Model(jr.Poisson(), jr.ElasticNet(0.2)), "count"),
    ("bounded-logit", Model(jr.Binomial(), jr.L2(0.01), bounds=(-0.1, 0.3)), "binary"),
    ("group-lasso", Model(penalty=jr.GroupLasso(0.3, [0, 0, 1, 1])), "real"),
    ("proximal-gradient", Model(penalty=jr.L1(0.1), solver=jr.ProximalGradient()), "real"),
    ("huber-by-interior-point", Model(jr.Huber(1.0), solver=jr.InteriorPoint()), "real"),
]:
    case(f"fit-{name}", ONE, fit, model, X, Y[kind], weights=WEIGHTS, offset=None if kind == "label" else OFFSET)

case("fit-collinear", ONE, fit, Model(), COLLINEAR, Y["real"])
case("fit-separated", ONE, fit, LOGISTIC, X, X[:, 0] > 0)
case("fit-firth", ONE, fit, Model(jr.Binomial(), jr.Firth()), X, X[:, 0] > 0)
case("fit-out-of-steps", ONE, fit, Model(jr.Binomial(), solver=jr.Newton(max_steps=1)), X, Y["binary"])
case("fit-wide-ridge", ONE, fit_new, Model(jr.Binomial(), jr.L2(0.5)), "binary", 30, 90)
case("fit-wide-lasso", ONE, fit_new, Model(penalty=jr.L1(0.2)), "real", 30, 90)
case("fit-wide-least-norm", ONE, lambda: {"params": fit_new(Model(), "real", 12, 30)["params"]})
case("fit-long", ONE, fit_new, LOGISTIC, "binary", 140_000, 8)
case("fit-long-and-broad", ONE, fit_new, POISSON, "count", 10_000, 110)
case("fit-quantile-shortlist", ONE, fit_new, Model(jr.Quantile(0.4)), "real", 12_001, 4)
case("fit-quantile-band", ONE, fit_new, Model(jr.Quantile(0.4)), "real", 270_001, 4)


@pinned(ONE)
def fit_polynomial():
    years = 2000 + 10 * X[:, 0]
    fit = jr.fit(Model(features=jr.Polynomial(6)), years, Y["real"])
    return {"predictions": fit.predict(years), "objective": fit.objective, "status": fit.status}


@pinned(ONE)
def fit_formula():
    frame = pd.DataFrame({"y": Y["spread"], "x": np.where(WEIGHTS, X[:, 0], np.nan), "g": CLUSTERS % 4})
    model = Model(jr.NegativeBinomial(), features=jr.Formula("y ~ x + C(g)"))
    fit = jr.fit(model, frame, exposure=np.exp(OFFSET), missing="drop")
    return of_fit(fit, theta=fit.theta)


@pinned(SINGLE_PRECISION)
def fit_optax():
    optax = pytest.importorskip("optax")
    return fit(Model(solver=jr.Optax(optax.adam(0.02), tol=1e-5)), X, Y["real"])


@pinned(SINGLE_PRECISION)
def fit_ill_conditioned():
    near_copies = np.column_stack([X[:, :3], X[:, 0] + 1e-4 * X[:, 3]])
    return {"status": fit(Model(), jnp.asarray(near_copies, "float32"), Y["real"])["status"]}


@pinned(SINGLE_PRECISION)
def fit_under_vmap():
    each = jax.vmap(lambda y: jr.fit(POISSON, jnp.asarray(X, "float32"), y))
    return of_fit(jax.jit(each)(jnp.asarray(MANY["count"], "float32").at[1, 0].set(-1)))


@pinned(ONE)
def fit_under_grad():
    def slope(alpha, weights):
        return jr.fit(Model(penalty=jr.L2(alpha)), X, Y["real"], weights=weights).coef[0]

    with jax.enable_x64(True):
        in_alpha, in_weights = jax.jit(jax.grad(slope, (0, 1)))(0.1, 1 + WEIGHTS)
    return {"in_alpha": in_alpha, "in_weights": in_weights}


@pinned(ONE)
def objective():
    models = {"binary": Model(jr.Binomial(), jr.ElasticNet(0.1)), "real": Model(jr.Huber()), "count": POISSON}
    params = np.array([0.2, 0.5, -0.3, 0, 0.1])
    return {"objective": [jr.objective(model, params, X, Y[kind], weights=WEIGHTS) for kind, model in models.items()]}


def fit_many(model, X, y, **options):
    return of_fit(jr.fit_many(model, X, y, **options))


case("many-responses", BATCH, fit_many, Model(), X, MANY["real"], weights=WEIGHTS)
case("many-alphas", BATCH, fit_many, Model(jr.Binomial(), jr.L1(np.geomspace(0.3, 0.003, 6))), X, Y["binary"])
case("many-quantiles", BATCH, fit_many, Model(jr.Quantile([0.11, 0.52, 0.93])), X, Y["real"])


@pinned(BATCH)
def many_datasets_with_failures():
    """Ordinary, collinear, wholly and partly separated, with a NaN, and out of range."""
    designs, y = np.stack([X, COLLINEAR, X, RARE, X, X]), MANY["binary"].copy()
    y[2], y[3], y[5, 0], designs[4, 0, 0] = X[:, 0] > 0, np.maximum(y[3], RARE[:, 3]), 2, np.nan
    fits = jr.fit_many(LOGISTIC, designs, y)
    return of_fit(fits, limit=fits.limit[3])


@pinned(BATCH)
def many_on_the_boundary():
    y = MANY["count"].copy()
    y[2] *= X[:, 0] > 0
    return fit_many(Model(jr.Poisson("identity")), X, y)


def fit_groups(model, y):
    return of_fit(jr.fit_groups(model, X, y, groups=GROUPS))


case("groups-gaussian", BATCH, fit_groups, Model(), Y["real"])
case("groups-poisson", BATCH, fit_groups, POISSON, np.where(GROUPS == 1, 0, 1 + Y["count"]))


def infer(verb, model, X, y, **options):
    table = verb(model, X, y, **options)
    return {"params": table.fit.params, "status": table.fit.status, "se": table.se, "deviance": table.deviance}


case("infer-classical", ONE, infer, jr.infer, Model(), COLLINEAR, Y["real"], weights=WEIGHTS)
case("infer-gamma-hc3", ONE, infer, jr.infer, Model(jr.Gamma()), X, Y["amount"], cov="HC3")
case("infer-clusters", ONE, infer, jr.infer, LOGISTIC, X, Y["binary"], clusters=CLUSTERS)
case("infer-newey-west", ONE, infer, jr.infer, Model(), X, Y["real"], lags=3)
case("infer-quantile", ONE, infer, jr.infer, Model(jr.Quantile(0.7)), X, Y["real"])
case("infer-multinomial", ONE, infer, jr.infer, Model(jr.Multinomial()), X, Y["label"])
case("infer-many-gaussian", BATCH, infer, jr.infer_many, Model(), X, MANY["real"])
case("infer-many-theta", BATCH, infer, jr.infer_many, Model(jr.NegativeBinomial()), X, MANY["spread"], moderate=False)
case("infer-groups-gaussian", BATCH, infer, jr.infer_groups, Model(), X, Y["real"], groups=CLUSTERS % 4)
case("infer-groups-poisson", BATCH, infer, jr.infer_groups, POISSON, X, Y["count"] * (GROUPS != 3), groups=GROUPS)


@pinned(ONE)
def compare():
    pairs = [(Model(), Y["real"]), (LOGISTIC, Y["binary"])]
    tests = [jr.compare(jr.infer(model, X[:, :2], y), jr.infer(model, X, y)) for model, y in pairs]
    return {"statistics": [test.statistic for test in tests], "pvalues": [test.pvalue for test in tests]}


def diagnose(model, y):
    report = jr.diagnose(model, X, y)
    figures = {name: getattr(report, name) for name in ("leverage", "cooks_distance", "vif")}
    return figures | {"studentized": report.residuals.studentized}


case("diagnose-gaussian", ONE, diagnose, Model(), Y["real"])
case("diagnose-logit", ONE, diagnose, LOGISTIC, Y["binary"])


def scan(model, y, test):
    """One candidate lacks a value, one repeats a covariate, and one separates."""
    candidates = design(N, 8, seed=4)[0]
    candidates[0, 1], candidates[:, 2], candidates[:, 3] = np.nan, X[:, 0], (y > 0) & (CLUSTERS < 3)
    effects = jr.scan(model, X, y, candidates, test=test)
    return {"params": effects.coef, "se": effects.se, "status": effects.status}


case("scan-gaussian", BATCH, scan, Model(), Y["real"], "wald")
case("scan-logit", BATCH, scan, LOGISTIC, Y["binary"], "wald")
case("scan-score", BATCH, scan, POISSON, Y["count"], "score")


def bootstrap(model, X, y, size=40, **options):
    boot, refits = jr.bootstrap(model, X, y, n_resamples=size, key=7, **options), np.arange(size)
    figures = {"params": boot.fits.limit, "status": boot.fits.status}
    if options.get("scheme") in ("residual", "wild", "parametric"):
        figures["responses"] = boot.resample_response(refits)
    else:
        figures["weights"] = boot.resample_weights(refits)
    return figures | {"interval": boot.interval(0.8)}


case("boot-pairs-separated", BATCH, bootstrap, LOGISTIC, RARE, Y["binary"])
case("boot-pairs-in-many-tiles", BATCH, bootstrap, POISSON, X, Y["count"], size=3001)
case("boot-pairs-lasso", BATCH, bootstrap, LASSO, X, Y["real"])
case("boot-frequency", BATCH, bootstrap, Model(), X, Y["real"], weights=np.arange(N) % 4, weight_kind="frequency")
case("boot-bayesian", BATCH, bootstrap, Model(jr.Huber()), X, Y["real"], scheme="bayesian")
case("boot-stratified", BATCH, bootstrap, LOGISTIC, X, Y["binary"], scheme="stratified")
case("boot-cluster", BATCH, bootstrap, Model(), X, Y["real"], clusters=CLUSTERS)
case("boot-block", BATCH, bootstrap, Model(), X, Y["real"], block_length=5)
case("boot-residual", BATCH, bootstrap, Model(), X, Y["real"], scheme="residual")
case("boot-wild", BATCH, bootstrap, Model(), X, Y["real"], scheme="wild")
case("boot-wild-cluster", BATCH, bootstrap, Model(), X, Y["real"], scheme="wild", clusters=CLUSTERS)
case("boot-parametric", BATCH, bootstrap, POISSON, X, Y["count"], scheme="parametric")


def jackknife(model, y, **options):
    jack = jr.jackknife(model, X, y, **options)
    return {"params": jack.fits.params, "status": jack.fits.status, "se": jack.se}


case("jackknife-rows", ONE, jackknife, Model(), Y["real"])
case("jackknife-clusters", ONE, jackknife, LOGISTIC, Y["binary"], clusters=CLUSTERS)


def path(model, kind, n, p):
    X, eta = design(n, p)
    found = jr.path(model, X, responses(eta)[kind], n_alphas=10)
    fits = found.fits
    return {"params": fits.params, "objective": fits.objective, "status": fits.status, "alphas": found.alphas}


case("path-lasso", BATCH, path, LASSO, "real", N, 12)
case("path-ridge", BATCH, path, Model(penalty=jr.L2(1.0)), "real", N, 12)
case("path-broad-lasso", BATCH, path, LASSO, "real", 400, 100)
case("path-broad-ridge-logit", BATCH, path, Model(jr.Binomial(), jr.L2(1.0)), "binary", 400, 40)
case("path-wide", BATCH, path, Model(jr.Binomial(), jr.ElasticNet(1.0)), "binary", 30, 90)


def cross_validate(model, X, y, **options):
    cv = jr.cross_validate(model, X, y, n_alphas=8, key=3, **options)
    held_out = np.concatenate([test for _, test in cv.folds])
    return {"params": cv.fit.params, "status": cv.fit.status, "scores": cv.scores, "held_out": held_out}


case("cv-elastic-net", BATCH, cross_validate, Model(penalty=jr.ElasticNet(1.0)), X, Y["real"], l1_ratios=[0.5, 1])
case("cv-ridge-logit", BATCH, cross_validate, Model(jr.Binomial(), jr.L2(1.0)), X, Y["binary"])
case("cv-leave-one-out", BATCH, cross_validate, Model(penalty=jr.L2(1.0)), X, MANY["real"], folds="loo")
case("cv-degrees", BATCH, cross_validate, Model(), X[:, 0], Y["real"], degrees=[1, 2, 3], groups=CLUSTERS)


def bias_variance(model, world, **options):
    with jax.enable_x64(True):  # Draws in float32 may round differently on another processor.
        study = jr.bias_variance(model, world, np.linspace(-0.9, 0.9, 7), n_replicates=30, key=5, **options)
    return {"error": study.error, "variance": study.variance}


WAVE = jr.World(lambda x: jnp.sin(3 * x), jr.worlds.uniform(40), noise=0.1)
COUNTS = jr.World(lambda x: jnp.exp(1 + x * x), np.linspace(-1, 1, 40), family=jr.Poisson())
case("bias-variance-degrees", BATCH, bias_variance, Model(), WAVE, degrees=[1, 2, 3, 4])
case("bias-variance-deviance", BATCH, bias_variance, POISSON, COUNTS, loss="deviance")


def digest(values):
    """Whole numbers as a string, to be matched exactly. Others as that of where they are not finite, and then their
    largest and mean sizes and a few of them.
    """
    values = np.asarray(values, float).ravel()
    finite = np.isfinite(values)
    if finite.all() and (values == values.round()).all():
        text = ("" if ((values >= 0) & (values <= 9)).all() else " ").join(map(str, values.astype(int)))
        return text if len(text) <= 40 else f"{text[:12]}... crc {zlib.crc32(text.encode()):x}"
    kinds = np.isnan(values) + 2 * np.isposinf(values) + 3 * np.isneginf(values)
    values = values[finite]
    if len(values) > 5:
        values = [abs(values).max(), abs(values).mean(), *values[np.linspace(0, len(values) - 1, 3).astype(int)]]
    return ["" if finite.all() else digest(kinds), *(float(f"{value:.10g}") for value in values)]


def figures(name):
    return {key: digest(values) for key, values in CASES[name][1]().items()}


@pytest.mark.parametrize("name", CASES)
def test_answer_is_as_pinned(name):
    found, pins = figures(name), json.loads(PINS.read_text())[name]
    assert found.keys() == pins.keys()
    for key, pin in pins.items():
        if isinstance(pin, str):
            assert found[key] == pin, key
            continue
        assert found[key][0] == pin[0], f"{key} is not finite in other places"
        # The pin and the new answer may each be off by the accuracy.
        tolerance = 2 * CASES[name][0] * (1 if key in DIRECT else AMPLIFIED) * np.abs(pin[1:]).max(initial=0)
        np.testing.assert_allclose(found[key][1:], pin[1:], rtol=0, atol=tolerance, err_msg=key)


if __name__ == "__main__":
    pins = json.loads(PINS.read_text()) if sys.argv[1:] else {}
    pins |= {name: figures(name) for name in sys.argv[1:] or CASES}
    lines = [f'"{name}":{json.dumps(pins[name], separators=(",", ":"))}' for name in CASES]
    PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
