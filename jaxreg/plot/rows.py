"""The four classical pictures of a fit's rows. Each numbers the three that stand out most."""

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from jaxreg.arrays import Array
from jaxreg.plot.axes import prepared
from jaxreg.statistics.diagnostics import Diagnostics

MAX_BINS = 12
MAX_VECTOR_POINTS = 5000


def residuals(report: Diagnostics, *, ax: Axes | None = None) -> Axes:
    """Plot deviance residuals against the fitted means. A trend is a sign of curvature."""
    values = np.asarray(report.residuals.deviance)
    ax = _scatter(prepared(ax, "Fitted mean", "Residual"), report.fitted, values, abs(values), trend=True)
    ax.axhline(0, color="0.6", linewidth=1, linestyle=":")
    return ax


def qq(report: Diagnostics, *, ax: Axes | None = None) -> Axes:
    """Plot standardised residuals against the normal quantiles that they should lie near."""
    values = np.asarray(report.residuals.standardized)
    expected = ndtri((values.argsort().argsort() + 0.5) / np.isfinite(values).sum())
    ax = _scatter(prepared(ax, "Normal quantile", "Standardised residual"), expected, values, abs(values))
    ax.axline((0, 0), slope=1, color="0.6", linewidth=1, linestyle=":")
    return ax


def scale_location(report: Diagnostics, *, ax: Axes | None = None) -> Axes:
    """Plot the size of the residuals against the fitted means. A trend says that the variance is not the family's."""
    values = np.sqrt(np.abs(report.residuals.standardized))
    ax = prepared(ax, "Fitted mean", "Root of the standardised residual's size")
    return _scatter(ax, report.fitted, values, values, trend=True)


def leverage(report: Diagnostics, *, ax: Axes | None = None) -> Axes:
    """Plot standardised Pearson residuals against leverage, with the curves on which Cook's distance is 0.5."""
    hat, cooks = np.asarray(report.leverage), np.asarray(report.cooks_distance)
    rank = np.nansum(hat)
    with np.errstate(divide="ignore", invalid="ignore"):
        values = np.sign(report.residuals.pearson) * np.sqrt(cooks * rank * (1 - hat) / hat)
    ax = _scatter(prepared(ax, "Leverage", "Standardised Pearson residual"), hat, values, cooks)
    ax.set(xlim=(0, ax.get_xlim()[1]), ylim=ax.get_ylim())
    grid = np.linspace(0.001, 0.999, 500)
    curves = ax.plot(grid, np.outer(np.sqrt(0.5 * rank * (1 - grid) / grid), [-1, 1]), "C3--", linewidth=1)
    if np.nanmax(cooks, initial=0) > 0.1:  # otherwise they are out of sight
        ax.legend(curves[:1], ["Cook's distance 0.5"])
    return ax


def _scatter(ax: Axes, x: Array, y: np.ndarray, size: np.ndarray, *, trend: bool = False) -> Axes:
    x, shown = np.asarray(x), np.flatnonzero(np.isfinite(x + y))
    many = len(shown) > MAX_VECTOR_POINTS
    ax.plot(
        x[shown], y[shown], ".", color="C0", alpha=0.2 if many else 0.6, markersize=2 if many else 6, rasterized=many
    )
    if trend and len(shown) >= 20:
        bins = np.array_split(shown[np.argsort(x[shown])], min(len(shown) // 10, MAX_BINS))
        ax.plot(*np.transpose([(x[rows].mean(), y[rows].mean()) for rows in bins]), color="C3", linewidth=1.2)
    for row in shown[np.argsort(-size[shown])[:3]]:
        ax.annotate(str(row), (x[row], y[row]), (3, 3), textcoords="offset points", size="small")
    return ax
