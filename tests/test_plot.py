import io

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from support import simulate

import jaxreg
from jaxreg import L1, Model, plot

NAMES = ["$\\bad{ and $", "_hidden", "<b>", "plain"]
X, Y = simulate("gaussian")
FRAME = pd.DataFrame(X, columns=NAMES)


def drawn(function, *arguments, **options):
    """The axes, once rendered, and their labelled lines."""
    ax = Figure().subplots()
    assert function(*arguments, **options, ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), format="svg")
    return ax, {line.get_label(): line.get_xydata().T for line in ax.lines}


def test_a_bootstraps_pictures():
    boot, order = jaxreg.bootstrap(Model(), FRAME, Y, n_resamples=200), np.argsort(X[:, 0])
    ax, lines = drawn(plot.distribution, boot, NAMES[0])
    assert (ax.get_xlabel(), sum(bar.get_height() for bar in ax.patches)) == (NAMES[0], 200)
    assert lines["Estimate"][0, 0] == boot.fit.coef[0]
    ax, _ = drawn(plot.intervals, boot)
    assert [label.get_text() for label in ax.get_yticklabels()] == NAMES
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], boot.interval()[1:])
    ax, _ = drawn(plot.band, boot, line := FRAME.assign(**dict.fromkeys(NAMES[1:], 0)))
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == set(boot.band(line).ravel())
    np.testing.assert_allclose(drawn(plot.refits, boot, FRAME)[1]["Fit"], [X[order, 0], boot.fit.predict(X)[order]])
    with pytest.raises(ValueError, match="neither one of"):
        plot.distribution(boot, "absent")


def test_a_studys_pictures():
    world = jaxreg.World(lambda x: jnp.sin(3 * x), jaxreg.worlds.uniform(40), noise=0.1)
    sweep = jaxreg.bias_variance(Model(), world, degrees=[12, 1, 3], n_replicates=64)
    np.testing.assert_allclose(
        drawn(plot.bias_variance, sweep)[1]["Variance"], [[1, 3, 12], sweep.average.variance[[1, 2, 0]]]
    )
    np.testing.assert_allclose(drawn(plot.bias_variance, sweep[1])[1]["Squared bias"][1], sweep[1].bias2)
    x, truth = drawn(plot.refits, sweep[1])[1]["Truth"]
    np.testing.assert_allclose(truth, np.sin(3 * x), atol=1e-6)


def test_paths_scores_and_fans():
    ax, _ = drawn(plot.path, jaxreg.path(Model(penalty=L1(1)), FRAME, Y))
    assert {text.get_text() for text in ax.get_legend().get_texts()} == set(NAMES)
    cv = jaxreg.cross_validate(Model(penalty=jaxreg.ElasticNet(1)), X, Y, l1_ratios=[0.5, 1])
    _, lines = drawn(plot.cross_validation, cv)
    np.testing.assert_allclose(lines["l1_ratio 0.5"][:, ::-1], [cv.alphas[0], cv.scores[0]])
    np.testing.assert_allclose(lines["Best"][:, 0], [cv.best_alpha, cv.scores.min()])
    fits = jaxreg.fit_many(Model(jaxreg.Quantile([0.9, 0.1, 0.5])), X[:, 0], Y)
    ax, _ = drawn(plot.quantile_fan, fits, [0.0, 0.1])
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], fits.predict([0.0, 0.1])[[1, 2, 0]])


def test_a_reports_pictures():
    report = jaxreg.diagnose(Model(), X, Y, weights=np.arange(120) > 0)
    standardized = report.residuals.standardized[1:]
    for function, x, y in (
        (plot.residuals, report.fitted[1:], report.residuals.response[1:]),
        (plot.scale_location, report.fitted[1:], abs(standardized) ** 0.5),
        (plot.leverage, report.leverage[1:], standardized),
        (plot.qq, stats.norm.ppf((stats.rankdata(standardized) - 0.5) / 119), standardized),
    ):
        np.testing.assert_allclose(drawn(function, report)[0].lines[0].get_xydata().T, [x, y])


def test_intervals_and_bands_from_infer():
    x = np.linspace(0, 1, 40)
    table = jaxreg.infer(jaxreg.Model(), np.column_stack([x, x * x]), np.sin(5 * x))
    segments = plot.intervals(table, ax=Figure().subplots()).collections[0].get_segments()
    np.testing.assert_allclose([segment[:, 0] for segment in segments], table.interval()[1:])
    outline = plot.band(table, rows := np.column_stack([x, x * x]), ax=Figure().subplots()).collections[0]
    assert set(table.band(rows).ravel()) == set(outline.get_paths()[0].vertices[:, 1])


def test_rows_that_make_no_curve_get_points():
    table = jaxreg.infer(Model(), FRAME, Y)
    assert plot.band(table, FRAME, ax=Figure().subplots()).lines[0].get_linestyle() == "None"
    with pytest.raises(ValueError, match="'plain' does not"):
        plot.band(table, FRAME.assign(plain=1), column="plain", ax=Figure().subplots())
