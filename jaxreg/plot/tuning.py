"""How errors and coefficients change with a model's complexity."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxreg.plot.axes import PLAIN, along, prepared
from jaxreg.resampling.selection.results import CrossValidation, Path
from jaxreg.resampling.simulation.result import BiasVariance, Sweep

PARTS = {
    "error": ("Error", "k-"),
    "bias2": ("Squared bias", "C0-"),
    "variance": ("Variance", "C1-"),
    "noise": ("Noise", "C7:"),
}
AXES = {"degree": "Polynomial degree", "alpha": "alpha", "size": "Training rows"}
MAX_NAMED = 10


def bias_variance(result: Sweep | BiasVariance, *, column: int | str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the parts of the error, each within two Monte Carlo errors, over a sweep or a column of the test rows."""
    if isinstance(result, Sweep):
        order = np.argsort(result.values)
        loss = result[0].loss
        parts = result.average._asdict()
        x, name = np.asarray(result.values)[order], AXES[result.over]
    else:
        x, order, name = along(result.X_test, getattr(result.fits, "schema", None), column)
        loss, parts = result.loss, vars(result)
    ax = prepared(ax, name, f"Expected {loss}")
    errors = np.reshape(parts["error"], (len(x), -1)).mean(1)[order]
    top = np.inf
    if isinstance(result, Sweep):  # an overfit's variance would flatten all the rest
        top = 1.1 * max(4 * np.nanmin(errors), min(errors[0], errors[-1]))
    for part, (label, style) in PARTS.items():
        mean, se = (np.reshape(parts[key], (len(x), -1)).mean(1)[order] for key in (part, f"{part}_se"))
        (line,) = ax.plot(x, mean, style, marker="." * (isinstance(result, Sweep) and part != "noise"), label=label)
        ax.fill_between(x, mean - 2 * se, mean + 2 * se, errors < top, color=line.get_color(), alpha=0.2, linewidth=0)
    if np.nanmax(errors) > top > 0:
        ax.set_ylim(-0.03 * top, top)
    if isinstance(result, Sweep):
        _scale(ax, result.over, x)
    ax.legend()
    return ax


def path(result: Path, *, ax: Axes | None = None) -> Axes:
    """Plot each coefficient against alpha, in the data's units. The first to enter are named, or else the largest."""
    fits, alphas = result.fits, np.asarray(result.alphas)
    slopes = np.arange(len(fits.all_names)) % len(fits.names) >= fits.schema.intercept
    coef = np.reshape(fits.coef, (len(alphas), -1))
    names = np.array(fits.all_names)[slopes]
    ax = prepared(ax, "alpha", "Coefficient")
    sizes = np.nan_to_num(abs(coef)).max(0)
    named = [j for j in np.lexsort((-sizes, (abs(coef) > 0).argmax(0))) if sizes[j] > 0][:MAX_NAMED]
    ax.plot(
        alphas,
        np.delete(coef, np.append(named, np.flatnonzero(sizes == 0)).astype(int), 1),
        color="0.75",
        linewidth=0.6,
    )
    ax.plot(alphas, 0 * alphas, color="0.75", linewidth=0.6)
    lines = [ax.plot(alphas, coef[:, j])[0] for j in named]
    # The names go in afterwards, since matplotlib would drop one that begins with an underscore.
    legend = ax.legend(lines, ["name"] * len(lines), fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    for text, name in zip(legend.get_texts(), names[named], strict=True):
        text.set(text=name, **PLAIN)
    _scale(ax, "alpha", alphas)
    return ax


def cross_validation(result: CrossValidation, *, response: int = 0, ax: Axes | None = None) -> Axes:
    """Plot the scores, within a standard error, against alpha or else degree, with a curve for each other setting."""
    own = response if result.fit.status.ndim else ()
    columns = {name: values[own] for name, values in result.candidates().items() if name != "response"}
    if not columns:
        raise ValueError("this cross-validation searched neither alpha nor the degree, so it has no curve")
    over, length = list(columns)[-1], np.shape(result.scores)[-1]
    ax = prepared(ax, AXES[over], f"Held-out {result.scoring}")
    xs, scores, se = (
        np.reshape(part, (-1, length)) for part in (columns.pop(over), result.scores[own], result.se[own])
    )
    for i, (x, score, error) in enumerate(zip(xs, scores, se, strict=True)):
        label = ", ".join(f"{name} {values.flat[i * length]:g}" for name, values in columns.items())
        order = np.argsort(x)
        (line,) = ax.plot(x[order], score[order], ".-" if length < 30 else "-", label=label or None)
        ax.fill_between(
            x[order], *(score + [[-1], [1]] * error)[:, order], color=line.get_color(), alpha=0.15, linewidth=0
        )
    for choice, label, marker in (
        (result.best, "Best", "ko"),
        (result.one_se, "Simplest within one standard error", "ks"),
    ):
        ax.plot(
            getattr(choice, over)[own],
            choice.score[own],
            marker,
            fillstyle="full" if label == "Best" else "none",
            label=label,
        )
    _scale(ax, over, xs)
    ax.legend(fontsize="small")
    return ax


def _scale(ax: Axes, over: str, values: np.ndarray) -> None:
    if over != "alpha":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    elif values.min() > 0:
        ax.set_xscale("log")
    elif values.max() > 0:
        ax.set_xscale("symlog", linthresh=values[values > 0].min())
