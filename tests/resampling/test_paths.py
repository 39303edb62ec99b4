import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import CASES, optimality
from sklearn import linear_model
from support import assert_same_fit, simulate

import jaxreg
from jaxreg import L1, L2, ElasticNet, GroupLasso, Model, fit, path


def at(model, alpha):
    return dataclasses.replace(model, penalty=dataclasses.replace(model.penalty, alpha=alpha))


@pytest.fixture
def short_cuts_only(monkeypatch):
    """The batch would give the same answers, and so hide a fault in a short cut."""
    monkeypatch.setattr("jaxreg.fitting.paths.complete", lambda solution, *_: solution)
    monkeypatch.setattr("jaxreg.fitting.paths.solve_drawn", None)


@pytest.mark.usefixtures("short_cuts_only")
@pytest.mark.parametrize("l1_ratio", [1.0, 0.4])
@pytest.mark.parametrize(("n", "p", "shared"), [(200, 20, 0), (200, 20, 8), (40, 300, 0.5)])
def test_paths_are_scikit_learns(n, p, shared, l1_ratio):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) + shared * rng.normal(size=(n, 1))
    X = (X - X.mean(0)) / X.std(0)
    y = X[:, :5] @ [3, -2, 1, 1, 0.3] + rng.normal(size=n)
    ours = path(Model(penalty=ElasticNet(1.0, l1_ratio)), X, y, n_alphas=30, min_ratio=0.01)
    grid = linear_model.ElasticNetCV(l1_ratio=l1_ratio, alphas=30, eps=0.01, cv=2, tol=1.0).fit(X, y).alphas_
    options = {"l1_ratio": l1_ratio, "alphas": grid, "tol": 1e-14, "max_iter": 10**6}
    alphas, coef, _ = linear_model.enet_path(X, y - y.mean(), **options)
    np.testing.assert_allclose(ours.alphas, alphas, rtol=2e-8)
    np.testing.assert_allclose(ours.fits.coef, coef.T, atol=1e-6)
    np.testing.assert_array_equal(ours.n_active, (abs(coef) > 1e-12).sum(0))


@pytest.mark.usefixtures("short_cuts_only")
@pytest.mark.parametrize("options", [{}, {"standardize": False}, {"intercept": False}])
@pytest.mark.parametrize(
    ("name", "p", "penalty"),
    [
        ("gaussian", 6, ElasticNet(1, 0.7)),
        ("gaussian", 150, L1(1)),
        ("gaussian", 150, L2(1)),
        ("binomial", 150, L1(1)),
        ("poisson", 150, ElasticNet(1, 0.7)),
    ],
)
def test_the_short_cuts_are_optimal_on_untidy_data(name, p, penalty, options):
    (X, y), rng = simulate(name, n=70, p=p), np.random.default_rng(0)
    weights, offset, X = rng.integers(0, 3, 70), rng.normal(0, 0.2, 70), X - np.arange(p)
    X[:, 2], X[:, 3] = X[:, 1] if p > 6 else X[:, 2], 0
    model, spoilt = Model(CASES[name].family, penalty, **options), np.where(weights[:, None] > 0, X, np.nan)
    ours = path(model, spoilt, np.where(weights > 0, y, np.nan), weights=weights, offset=offset, n_alphas=6)
    assert ours.fits.ok.all()
    for alpha, member in zip(ours.alphas, ours.fits, strict=True):
        share, b = weights / weights.sum(), member.coef
        spread = np.sqrt(share @ (X - share @ X) ** 2) if model.standardize else 1
        l1, l2 = (0 if part is None else part for part in at(model, alpha).penalty.strengths())
        loss, slope = CASES[name].terms(member.intercept + X @ b + offset, y, member)
        gradient = (share * slope) @ X + l2 * spread**2 * b
        violation = np.where(b == 0, abs(gradient) - l1 * spread, abs(gradient + l1 * spread * np.sign(b)))
        assert (violation <= 1e-6 * X.std(0)).all()
        assert abs(share @ slope) * model.intercept < 1e-7
        assert member.objective == pytest.approx(
            share @ loss + l1 * abs(b * spread).sum() + l2 / 2 * ((b * spread) ** 2).sum()
        )
        assert member.identified[model.intercept + 3] != model.standardize


FREE = np.array([1, 0, 2, 0.5])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaussian", {"penalty": L1(1, factor=FREE)}),
        ("poisson", {"penalty": GroupLasso(1, list("abac"))}),
        ("binomial", {"penalty": L1(1), "bounds": (None, 0)}),
        ("negative-binomial", {"penalty": ElasticNet(1, 0.5)}),
        ("multinomial", {"penalty": L1(1)}),
        ("quantile", {"penalty": L1(1, factor=FREE)}),
        ("huber", {"penalty": L1(1)}),
    ],
)
def test_the_grid_starts_where_the_first_column_enters(name, options):
    (X, y), model = simulate(name, n=128), Model(CASES[name].family, **options)
    weights = np.random.default_rng(0).integers(1, 4, 128)
    ours = path(model, X, y, weights=weights, n_alphas=20)
    free = model.penalty.factor is not None
    near = path(model, X, y, weights=weights, alphas=np.append(ours.alphas[1:], 0.995 * ours.alphas[0]))
    assert ours.n_active[0] == free < near.n_active[0]
    for alpha, member in zip(ours.alphas, ours.fits, strict=True):
        assert optimality(name, at(model, alpha), member, X, y, weights, 0)[0] < 1e-6
    rows = np.repeat(np.arange(128), weights)
    if name in ("gaussian", "poisson"):
        np.testing.assert_allclose(path(model, X[rows], y[rows], n_alphas=20).alphas, ours.alphas)


def test_a_ridge_grid_runs_from_nothing_to_no_penalty():
    X, y = simulate("binomial", n=400, p=40)
    model = Model(jaxreg.Binomial(), L2(1))
    ours, plain = path(model, X, y, n_alphas=20), fit(Model(jaxreg.Binomial()), X, y)
    sizes = np.linalg.norm(ours.fits.coef * X.std(0), axis=1) / np.linalg.norm(plain.coef * X.std(0))
    assert sizes[0] < 0.01
    assert sizes[-1] > 0.99
    for i in (0, 9, 19):
        assert_same_fit(ours.fits[i], fit(at(model, ours.alphas[i]), X, y), X, 1e-6)
    assert "20 OK" in str(ours)
    assert ours.to_frame().shape == (20 * 41, 3)


def test_what_a_short_cut_leaves_is_still_solved():
    X, y = simulate("gaussian")
    model = Model(penalty=L1(1))
    ours = path(model, X, y, alphas=[0, 0.1])
    assert_same_fit(ours.fits[1], fit(Model(), X, y), X, 1e-6)
    assert not path(model, X, np.ones(120)).n_active.any()
    with pytest.raises(jaxreg.FitError, match="one value only"):
        path(Model(jaxreg.Binomial(), L1(1)), X, np.ones(120), n_alphas=2)
    for options, message in (
        ({"alphas": 5}, "n_alphas sets"),
        ({"alphas": [-1]}, "non-negative"),
        ({"min_ratio": 2}, "between"),
    ):
        with pytest.raises(ValueError, match=message):
            path(model, X, y, **options)


def test_under_jit_and_in_float32():
    (X, y), model = simulate("poisson"), Model(jaxreg.Poisson(), L1(1))
    traced = jax.jit(lambda X: path(model, X, y, n_alphas=8))(jnp.asarray(X))
    eager = path(model, X, y, n_alphas=8)
    np.testing.assert_allclose(traced.alphas, eager.alphas, rtol=2e-4)
    np.testing.assert_allclose(np.array(traced.fits.coef) * X.std(0), eager.fits.coef * X.std(0), atol=1e-4)
    assert traced.fits.coef.dtype == jnp.float32
