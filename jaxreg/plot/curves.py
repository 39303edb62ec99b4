"""Predictions along one column of X."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxreg.fitting.result import Fit
from jaxreg.plot.axes import along, in_view, prepared
from jaxreg.resampling.boot.result import Bootstrap
from jaxreg.resampling.simulation.decompose import N_CURVES
from jaxreg.resampling.simulation.result import BiasVariance
from jaxreg.statistics.inference import Inference


def refits(
    result: BiasVariance | Bootstrap,
    X: Any = None,
    *,
    column: int | str | None = None,
    ax: Axes | None = None,
    **rows: Any,
) -> Axes:
    """Draw the refitted curves: about the truth at a study's test rows, or about a bootstrap's fit at `X`.

    `rows` are an offset or an exposure for X.
    """
    if isinstance(result, Bootstrap) and X is not None:
        x, order, name = along(X, result.fit.schema, column)
        curves = result.fits[:N_CURVES].predict(X, **rows)
        lines = {"Fit": (result.fit.predict(X, **rows), "k")}
    elif isinstance(result, BiasVariance) and X is None:
        x, order, name = along(result.X_test, getattr(result.fits, "schema", None), column)
        curves = result.curves
        lines = {"Truth": (result.mean_test, "k"), "Mean of the refits": (result.mean_prediction, "C1--")}
    else:
        raise ValueError("refits takes a Bootstrap and some rows X, or one BiasVariance, such as sweep[0]")
    ax = prepared(ax, name, "Prediction")
    cloud = np.moveaxis(np.asarray(curves), 0, 1)[order].reshape(len(x), -1)
    ax.plot(x, cloud, color="C0", alpha=0.25, linewidth=0.8)[0].set_label("Refits")
    for label, (values, style) in lines.items():
        ax.plot(x, np.asarray(values)[order], style, linewidth=2)[0].set_label(label)
    ax.legend()
    return ax


def band(
    boot: Bootstrap | Inference,
    X: Any,
    level: float = 0.95,
    *,
    column: int | str | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot the fitted curve at `X`, inside `boot.band(X, level, **options)`; or the same for a result of `infer`.

    For a curve, hold X's other columns constant; if they vary too, each row gets a point and an interval. An infinite
    end reaches the edge.
    """
    x, order, name = along(X, boot.fit.schema, column)
    ends = np.asarray(boot.band(X, level, **options))
    fitted = boot.fit.predict(X, **{key: options[key] for key in ("offset", "exposure", "scale") if key in options})
    ax = prepared(ax, name, "Prediction")
    fitted = np.asarray(fitted)[order]
    jagged = _is_jagged(x, fitted.reshape(len(x), -1)[:, 0])
    lines = ax.plot(x, fitted, "." if jagged else "-")
    label = f"{100 * level:g}% {options.get('kind', 'confidence')} {'intervals' if jagged else 'band'}"
    for line, own in zip(lines, np.moveaxis(in_view(ax, ends[order]).reshape(len(x), -1, 2), 0, 2), strict=True):
        style: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25, "label": label if line is lines[0] else None}
        if jagged:
            ax.vlines(x, *own, **style)
        else:
            ax.fill_between(x, *own, linewidth=0, **style)
    ax.legend()
    return ax


def quantile_fan(fits: Fit, X: Any, *, column: int | str | None = None, ax: Axes | None = None, **rows: Any) -> Axes:
    """Plot the curves at `X` of a batch of quantile fits, shaded more deeply towards the middle."""
    taus = np.asarray(getattr(fits.family, "tau", 0))
    if taus.ndim != 1:
        raise ValueError("quantile_fan needs a batch of quantiles, such as fit_many(Model(Quantile([0.1, 0.9])), X, y)")
    x, order, name = along(X, fits.schema, column)
    ranks = np.argsort(taus)
    ax = prepared(ax, name, "Quantile of the response")
    curves = np.asarray(fits.predict(X, **rows))[ranks][:, order]
    for i in range(len(curves) // 2):
        ax.fill_between(x, curves[i], curves[-1 - i], color="C0", alpha=0.15, linewidth=0)
    for tau, curve in zip(taus[ranks], curves, strict=True):
        ax.plot(x, curve, color="C0", linewidth=2 if tau == 0.5 else 0.8)
        ax.annotate(f"{tau:g}", (x[-1], curve[-1]), (3, 0), textcoords="offset points", va="center", size="small")
    ax.margins(x=0.08)
    return ax


def _is_jagged(x: np.ndarray, values: np.ndarray) -> bool:
    """Tell whether the values at these sorted places are no function of them, or turn too often to be a curve."""
    rises = np.diff(values)
    rises[abs(rises) <= 1e-5 * np.nanmax(abs(values), initial=0)] = 0
    return bool((abs(rises[np.diff(x) == 0]) > 0).any() or (rises[1:] * rises[:-1] < 0).sum() > max(len(x) / 3, 4))
