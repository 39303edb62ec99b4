"""Estimates and their uncertainty."""

import numpy as np
from matplotlib.axes import Axes

from jaxreg.plot.axes import PLAIN, place_of, prepared
from jaxreg.resampling.boot.result import Bootstrap
from jaxreg.resampling.boot.tables import Summary
from jaxreg.statistics.inference import Inference


def distribution(result: Bootstrap | Summary, term: int | str = -1, *, ax: Axes | None = None) -> Axes:
    """Draw a histogram of one term's replicates, with its interval. Pass `boot.summary(...)` for other statistics."""
    summary = result.summary() if isinstance(result, Bootstrap) else result
    place = place_of(term, summary.names)
    values = np.reshape(summary.replicates, (len(summary.replicates), -1))[:, place]
    missing, values = np.isnan(values).sum(), values[~np.isnan(values)]
    ax = prepared(ax, summary.names[place], "Refits" + f" ({missing:,} more have no finite value)" * bool(missing))
    ax.hist(values, int(np.clip(len(values) ** 0.5, 1, 60)), color="C0", alpha=0.6)
    ax.axvline(float(np.ravel(summary.estimate)[place]), color="k", label="Estimate")
    low, high = np.reshape(summary.interval, (-1, 2))[place]
    label = f"{100 * summary.level:g}% interval, {low:.3g} to {high:.3g}"
    ax.vlines([low, high], 0, 1, "k", "dashed", label=label, transform=ax.get_xaxis_transform())
    ax.margins(y=0.2)
    ax.legend(loc="upper right", framealpha=1)
    return ax


def intervals(result: Inference | Bootstrap | Summary, *, ax: Axes | None = None) -> Axes:
    """Plot each estimate on its interval; a fit's intercept is left out. An arrow marks an infinite end."""
    if isinstance(result, Inference):
        if result.fit.status.ndim:
            raise ValueError("intervals draws one fit; take a member of the batch first, as in tables[0]")
        estimates, ends, names, level = result.fit.params, result.interval(), result.fit.all_names, 0.95
    else:
        summary = result.summary() if isinstance(result, Bootstrap) else result
        estimates, ends, names, level = summary.estimate, summary.interval, summary.names, summary.level
    shown = np.ones(np.shape(estimates), bool)
    if not isinstance(result, Summary) and result.fit.coef.size:
        shown[..., : result.fit.schema.intercept] = False
    estimates, ends = np.asarray(estimates)[shown], np.asarray(ends)[shown].T
    rows = np.arange(shown.sum())
    ax = prepared(ax, f"Estimate, with its {100 * level:g}% interval", "")
    ax.axvline(0, color="0.8", linewidth=1)
    known = np.append(estimates, [0, *ends.ravel()])
    known = known[np.isfinite(known)]
    edges = np.array([known.min(), known.max()]) + np.ptp(known) * np.array([-0.1, 0.1])
    ax.hlines(rows, *ends.clip(*edges), color="C0")
    ax.plot(estimates, rows, "o", color="C0", markersize=4)
    for end, edge, arrow in zip(ends, edges, "<>", strict=True):
        ax.plot(np.full(np.isinf(end).sum(), edge), rows[np.isinf(end)], arrow, color="C0")
    ax.set_yticks(rows, np.array(names)[shown.ravel()], **PLAIN)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    return ax
