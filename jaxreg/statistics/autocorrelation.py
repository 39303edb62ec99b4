"""Newey and West's sandwich, for rows in order of time."""

import numpy as np

from jaxreg.arrays import Array, Float, masked, namespace
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import held, square_root
from jaxreg.linalg.segments import squares
from jaxreg.statistics.linearised import Linearised

LEAST_WINDOW = 1.3  # times the root of the number of rows, which is Lazarus, Lewis, Stock and Watson's rule
BIAS = 0.04  # the share of an autoregression's long-run variance that the window may miss
LONGEST_WINDOW = 0.8  # as a share of the rows


def newey_west(near: Linearised, lags: int | None) -> tuple[Float[Array, "*B r r"], Float[Array, "*B"]]:
    """Return the middle of the sandwich and its degrees of freedom.

    Given `lags`, it is the textbook's. Otherwise the window follows the scores' persistence, and the middle and its
    degrees of freedom have the mean and the variance that a window of that share of the rows has in the limit.
    """
    xp, n = namespace(near.design), near.sample.size
    scores = near.scores * near.sample.weights[..., None]
    rows = scores.shape[-2]
    if lags is not None:
        return _bartlett(scores, xp.clip(n, 1, lags + 1), min(rows, lags + 1)), n - near.rank
    persistence = _persistence(held(scores), n)
    wanted = xp.maximum(LEAST_WINDOW * xp.sqrt(n), 2 * persistence / (1 - persistence**2) / BIAS)
    window = xp.maximum(xp.floor(xp.minimum(wanted, LONGEST_WINDOW * n)), 1)
    share = window / n
    kept = (1 - share + share**2 / 3) * (n - near.rank) / xp.maximum(n - 1, 1)
    longest = int(np.nan_to_num(window).max()) if xp is np else int(LONGEST_WINDOW * rows) + 1
    return _bartlett(scores, window, longest) / kept[..., None, None], xp.minimum(1.5 / share, n - near.rank)


def _bartlett(scores: Float[Array, "*B n r"], window: Array, longest: int) -> Float[Array, "*B r r"]:
    """Sum the squares of moving sums of the scores, which gives their autocovariances Bartlett's weights."""
    xp, members = namespace(scores), scores.ndim - 2
    totals = xp.cumsum(xp.pad(scores, [(0, 0)] * members + [(1, longest - 1), (0, 0)]), -2)
    ends = xp.arange(1, totals.shape[-2]).reshape((1,) * members + (-1, 1))
    begins = xp.maximum(ends - window.astype(ends.dtype)[..., None, None], 0)
    return squares(totals[..., 1:, :] - xp.take_along_axis(totals, begins, -2)) / window[..., None, None]


def _persistence(scores: Array, n: Array) -> Array:
    """Return the greatest autocorrelation of any combination of the scores, with Kendall's correction for bias."""
    xp = namespace(scores)
    scores = masked(xp.isfinite(xp.square(scores).sum((-2, -1))), scores, 0)
    factor = square_root(squares(scores), xp.zeros(scores.shape[:-2], scores.dtype))
    sizes = xp.square(factor).sum(-2, keepdims=True)
    kept = sizes > float(np.finfo(sizes.dtype).eps) ** 0.5 * sizes.max(-1, keepdims=True)
    white = dot(scores, factor / xp.where(kept, sizes, np.inf))
    lagged = dot(white[..., 1:, :].mT, white[..., :-1, :])
    largest = xp.linalg.eigvalsh((lagged + lagged.mT) / 2)[..., -1]
    return xp.clip(largest + (1 + 3 * largest) / n, 0, 0.9999)
