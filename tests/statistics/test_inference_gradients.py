"""Gradients of inference where singular values tie or vanish, against finite differences of NumPy's route."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg import Model
from jaxreg.execution import single, traced
from jaxreg.linalg.roots import kept_orthonormal, square_root

pytestmark = pytest.mark.usefixtures("x64")

FACTORIAL = np.tile([[-1.0, -1], [-1, 1], [1, -1], [1, 1]], (4, 1))
REPEATED = np.array([[1, 0, 0, 0], [0, 1, 2, 0.0]])  # adds a multiple of the second column, and a column of zeros
RNG = np.random.default_rng(0)
NOISY, WAY = RNG.normal(size=16), RNG.normal(size=(16, 3))
TIDY = np.repeat([3.0, 1, 2, 6], 4) + FACTORIAL[:, 0]  # one coefficient and four residuals are 0
STEP = 1e-5


@pytest.fixture
def check(monkeypatch):
    def assert_right_slopes(figures, y, mixing):
        def data(t):
            return (FACTORIAL + t * WAY[:, :2]) @ mixing, y + t * WAY[:, 2]

        above, below = figures(*data(STEP)), figures(*data(-STEP))
        # The traced solver is slow to compile, so it gives way to the solution that the eager one finds.
        solutions, solve_one = [], single.solve_one
        monkeypatch.setattr(single, "solve_one", lambda *given: solutions.append(solve_one(*given)) or solutions[-1])
        jaxreg.fit(Model(), *data(0))
        monkeypatch.setattr(traced, "solve", lambda problem: jax.tree.map(jnp.asarray, solutions[-1]))
        for name, slope in jax.jit(jax.jacrev(lambda t: figures(*data(t))))(0.0).items():
            np.testing.assert_allclose(slope, (above[name] - below[name]) / (2 * STEP), 1e-5, 1e-8, err_msg=name)

    return assert_right_slopes


@pytest.mark.parametrize(
    ("options", "y", "mixing"),
    [({}, TIDY, np.eye(2)), ({"cov": "HC3"}, NOISY, REPEATED), ({"clusters": np.arange(16) // 6}, NOISY, np.eye(2))],
    ids=["balanced", "collinear", "few-clusters"],
)
def test_infer(options, y, mixing, check):
    def figures(X, y):
        table = jaxreg.infer(Model(), X, y, **options)
        tested = ["x0", "x0"] + ["x1"] * (X.shape[1] == 2)
        return {name: getattr(table, name)[1] for name in ("se", "statistics", "pvalues")} | {
            "interval": table.interval()[1],
            "wald": table.wald(tested).pvalue,
            "band": table.band(X + np.eye(*X.shape)[::-1], kind="prediction")[0],
            "loglik": table.loglik,
        }

    check(figures, y, mixing)


@pytest.mark.parametrize(("y", "mixing"), [(TIDY, np.eye(2)), (NOISY, REPEATED)], ids=["balanced", "collinear"])
def test_diagnose(y, mixing, check):
    def figures(X, y):
        report = jaxreg.diagnose(Model(), X, y)
        tests = {name: report.checks[name].statistic for name in ("constant variance", "independence", "normality")}
        by_row = {"leverage": report.leverage, "cooks": report.cooks_distance, **report.residuals._asdict()}
        return tests | by_row | {"vif": report.vif[0]}

    check(figures, y, mixing)


def test_roots_have_second_derivatives_at_ties():
    def figures(t):
        matrix = FACTORIAL + t * WAY[:, :2]
        basis, root = kept_orthonormal(jnp.eye(2) / 4, matrix), square_root(matrix.T @ matrix, jnp.zeros(()))
        return jnp.stack([basis @ basis.T, root @ root.T])

    def expected(t):
        matrix = FACTORIAL + t * WAY[:, :2]
        return jnp.stack([jnp.linalg.inv(matrix.T @ matrix), matrix.T @ matrix])

    np.testing.assert_allclose(*(jax.jit(jax.hessian(function))(0.0) for function in (figures, expected)), 1e-10)
