"""How much a sandwich varies from sample to sample, and so the degrees of freedom of each contrast.

One contrast's are Satterthwaite's, under Imbens and Kolesar's model of a random effect for each cluster. Several have
those of the Wishart matrix with the same total variance, as in Pustejovsky and Tipton's HTZ test.

A `direction` is a contrast of the coefficients of orthonormal columns. The methods take them as (m, ..., q, r): m tests
of q contrasts each, for each member. `moments` gives the mean (m, ..., q, q) of their estimated covariance, and the
sum (m, ...) of its entries' variances.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxreg.arrays import Array, Bool, Float, Int, namespace, pytree, replaced, static
from jaxreg.linalg.products import dot, einsum
from jaxreg.linalg.roots import held, kept_orthonormal, square_root
from jaxreg.linalg.segments import Segments, in_pieces, squares

TOLERATED_BIAS = 0.1  # in a variance
LEAST_DF = 0.25
MAX_FOLDED = 16  # coefficients, beyond which the fourth moments cost far more than the fit


class Moments(NamedTuple):
    """The mean of a sandwich's middle, the `truth` that it estimates, and the covariance of its entries."""

    mean: Float[Array, "*B r r"]
    truth: Float[Array, "*B r r"]
    covariance: Float[Array, "*B r*r r*r"]

    @property
    def cells(self) -> int:
        return self.mean.size

    def moments(self, directions: Array) -> tuple[Array, Array]:
        r, projection = self.mean.shape[-1], squares(directions)
        paired = self.covariance.reshape(*self.mean.shape, r, r).swapaxes(-3, -2).reshape(self.covariance.shape)
        flat = namespace(directions).moveaxis(projection.reshape(*projection.shape[:-2], -1), 0, -2)
        variance = namespace(directions).moveaxis((dot(flat, paired) * flat).sum(-1), -1, 0)
        return dot(dot(directions, self.mean), directions.mT), variance

    def mixed(self, own: Array, shared: Array) -> "Moments":
        """Combine members for two covariances and their sum, for errors with these multiples (B, 1, 1) of the two."""
        first, second, both = self.covariance[:, None]
        covariance = own * own * first + shared * shared * second + own * shared * (both - first - second)
        mean, truth = (own * each[:1] + shared * each[1:2] for each in (self.mean, self.truth))
        return Moments(mean, truth, covariance)

    def folded(self) -> "Moments":
        return self

    def padded(self, length: int) -> "Moments":
        return self


class ByRow(NamedTuple):
    """The moments for independent rows. A bound, exact for a factor, allows for the residuals' correlations."""

    mean: Float[Array, "*B r r"]
    rows: Float[Array, "*B n r"]  # whose fourth moments are half the covariance

    @property
    def truth(self) -> Array:
        return self.mean

    @property
    def cells(self) -> int:
        return self.rows[..., 0].size

    def moments(self, directions: Array) -> tuple[Array, Array]:
        xp, (m, *members, q, r) = namespace(directions), directions.shape
        along = dot(xp.moveaxis(directions, 0, -3).reshape(*members, m * q, r), self.rows.mT)
        lengths = xp.square(along).reshape(*members, m, q, -1).sum(-2)
        variance = 2 * xp.moveaxis(einsum("...i,...i->...", lengths, lengths), -1, 0)
        return dot(dot(directions, self.mean), directions.mT), variance

    def folded(self) -> Moments:
        xp, r = namespace(self.rows), self.rows.shape[-1]
        first, second = np.triu_indices(r)
        places = np.zeros((r, r), np.int32)
        places[first, second] = places[second, first] = np.arange(len(first))
        columns = np.ascontiguousarray(self.rows.mT) if xp is np else self.rows.mT
        distinct = squares((columns[..., first, :] * columns[..., second, :]).mT)
        return Moments(self.mean, self.mean, 2 * distinct[..., places.ravel(), :][..., places.ravel()])

    def padded(self, length: int) -> "ByRow":
        return self._replace(rows=pad_rows(self.rows, length))


@pytree
class ByCluster:
    """The errors' covariance is taken to be `diag(variances)`, plus `effects @ effects.T` within each cluster."""

    codes: Int[Array, "*B n"]
    columns: Float[Array, "*B n r"]  # orthonormal
    adjusted: Float[Array, "*B n r"]  # whose products with a cluster's residuals are its score
    variances: Float[Array, "*B n 1"]
    effects: Float[Array, "*B n #classes"]
    truth: Float[Array, "*B r r"]  # the covariance of the coefficients
    count: int | None = static()  # a bound on the codes

    @classmethod
    def of(cls, clusters: Segments, loads: Array, *rows: Array) -> "ByCluster":
        """The `loads` are each cluster's `effects.T @ columns`."""
        xp, shape = namespace(*rows), clusters.codes.shape
        columns, adjusted, variances, effects = (xp.broadcast_to(each, (*shape, each.shape[-1])) for each in rows)
        if xp is np and len(shape) == 1:  # Rows in the order of their clusters are several times quicker to gather.
            order = clusters.order
            columns, adjusted, variances, effects = (
                each.take(order, 0) for each in (columns, adjusted, variances, effects)
            )
            clusters = Segments(clusters.codes[order], clusters.count)
        shared = loads.reshape(*shape[:-1], -1, columns.shape[-1])
        truth = dot(columns.mT, variances * columns) + squares(shared)
        return cls(clusters.codes, columns, adjusted, variances, effects, truth, clusters.count)

    @property
    def cells(self) -> int:
        return self.columns.size if namespace(self.codes) is not np else 4 * self.codes.size + self._cluster_cells

    def moments(self, directions: Array) -> tuple[Array, Array]:
        xp = namespace(directions)
        whole, shared, left = self._score_covariances(directions)
        first, second = (
            einsum("...gst,...gts->...", each, each) + xp.square(xp.trace(each, 0, -2, -1)).sum(-1)
            for each in (whole, shared)
        )
        variance = first - second
        *lead, count, q, p = left.shape
        if count < p:  # Fewer clusters than coefficients: their pairs are the cheaper to sum over.
            traces, right = xp.zeros((*lead, count, count), left.dtype), xp.roll(left, p // 2, -1)
            for s in range(q):
                across = dot(left[..., s, :], right.reshape(*lead, -1, p).mT).reshape(*lead, count, count, q)
                variance += (across * across.swapaxes(-3, -2)).sum((-3, -2, -1))
                traces += across[..., s]
            return whole.sum(-3), variance + xp.square(traces).sum((-2, -1))
        for s in range(q):
            first = dot(left[..., s, :].mT, left.reshape(*lead, count, -1)).reshape(*lead, p, q, p)
            second = xp.roll(first, p // 2, (-3, -1))
            variance += (first * (second + second.swapaxes(-3, -1))).sum((-3, -2, -1))
        return whole.sum(-3), variance

    def folded(self) -> Moments:
        xp, (*members, _, r) = namespace(self.columns), self.columns.shape
        identity = xp.broadcast_to(xp.eye(r, dtype=self.columns.dtype), (1, *members, r, r))
        whole, shared, left = (each[0] for each in self._score_covariances(identity))

        def products(values: Array, width: int) -> Array:
            """Sum over the clusters, with the two directions on one axis and the two other indices on the next."""
            sums = squares(values.reshape(*members, -1, r * width)).reshape(*members, r, width, r, width)
            return sums.swapaxes(-3, -2).reshape(*members, r * r, -1)

        first = products(left, 2 * r)
        second = xp.roll(first.reshape(*members, r * r, 2 * r, 2 * r), r, (-2, -1)).reshape(first.shape)
        half = products(whole, r) - products(shared, r) + dot(first, second.mT)
        return Moments(whole.sum(-3), self.truth, half + half.reshape(*members, -1, r, r).mT.reshape(half.shape))

    def padded(self, length: int) -> "ByCluster":
        rows = {name: pad_rows(getattr(self, name), length) for name in ("columns", "adjusted", "variances", "effects")}
        return replaced(self, codes=pad_rows(self.codes[..., None], length)[..., 0], count=None, **rows)

    @property
    def _count(self) -> int:
        return self.count or (int(self.codes.max()) + 1 if namespace(self.codes) is np else self.codes.shape[-1])

    @property
    def _cluster_cells(self) -> int:
        return 4 * self._count * self.columns[..., 0, :].size

    def _score_covariances(self, directions: Array) -> tuple[Array, Array, Array]:
        """Return the covariance of each cluster's scores, the part that the fit causes, and a factor `left` of that.

        The fit gives clusters g and h the covariance `left[g] @ right[h].T`, where `right` has the halves exchanged.
        """
        xp, (m, *members, q, r) = namespace(directions), directions.shape
        clusters = Segments(self.codes, self._count)
        along = dot(self.adjusted, xp.moveaxis(directions, 0, -3).reshape(*members, m * q, r).mT)
        weighted = self.variances * along

        def by_test(sums: Array) -> Array:
            return xp.moveaxis(sums.reshape(*members, clusters.count, m, q, -1), -3, 0)

        alike = xp is np and bool((self.variances == self.variances[..., :1, :]).all())
        sums = clusters.grams(xp.concatenate([along, *[weighted] * (not alike), self.effects], -1), self.columns)
        fitted, common = by_test(sums[..., : m * q, :]), by_test(clusters.grams(along, self.effects))
        moved = self.variances[None, ..., :1, :, None] * fitted if alike else by_test(sums[..., m * q : 2 * m * q, :])
        for place in range(-self.effects.shape[-1], 0):
            moved += common[..., place, None] * sums[None, ..., place, None, :]
        if q == 1:
            own = xp.moveaxis(clusters.sums(along * weighted), -1, 0)[..., None, None]
        else:
            own = xp.stack(
                [clusters.grams(*(each[..., i * q : (i + 1) * q] for each in (along, weighted))) for i in range(m)]
            )
        other = dot(fitted.reshape(m, *members, -1, r), self.truth / 2).reshape(fitted.shape)
        other -= moved
        half = _outer(fitted, other)
        shared = half + half.mT
        return own + _outer(common, common) + shared, shared, xp.concatenate([fitted, other], -1)


Variability = Moments | ByRow | ByCluster


class Middle(NamedTuple):
    """The middle of a sandwich, in the coefficients of orthonormal columns. The rest is as in `Sandwich`."""

    matrix: Float[Array, "*B r r"]
    df: Array  # the most that any test has
    unseen: Array
    variabilities: tuple[Variability, ...] = ()
    n_clusters: Array | None = None
    observed: Array | bool = False


@pytree
class Sandwich:
    """What the tests need to know of a sandwich, beyond the covariance that it gives."""

    axes: Float[Array, "*B k r"]  # the direction of each coefficient, about a polynomial's origin
    unseen: Float[Array, "*B r r"]  # positive along the directions whose variance no residual shows
    variabilities: tuple[Variability, ...]  # of which the greatest counts
    most_df: Float[Array, "*B"]  # which every test has, if there are no variabilities
    observed: Bool[Array, "*B"]  # whether the data refuted the expected information, so that the bread is the observed

    def sees(self, directions: Array) -> Array:
        return is_seen(directions, self.unseen)

    def df(self, directions: Float[Array, "*B m r"]) -> Float[Array, "*B m"]:
        """Return each direction's degrees of freedom, which mean nothing for one that is not seen."""
        return degrees_of_freedom(directions, self.variabilities, self.most_df, self.sees(directions))

    def joint_df(self, directions: Float[Array, "*B q r"]) -> Float[Array, "*B"]:
        """Return the degrees of freedom of the covariance of `directions`. Those that are not 0 must be independent."""
        xp = namespace(directions)
        directions = _unit(directions)
        q = directions.any(-1).sum(-1).astype(directions.dtype)

        def each(variability: Variability) -> Array:
            mean = xp.nan_to_num(variability.moments(directions[None])[0][0])
            root = square_root(mean, xp.zeros(mean.shape[:-2], mean.dtype))
            sizes = xp.square(held(root)).sum(-2, keepdims=True)
            kept = sizes > float(np.finfo(sizes.dtype).eps) ** 0.75 * sizes.max(-1, keepdims=True)
            basis = kept_orthonormal(held(root) / xp.where(kept, sizes, np.inf), root.mT)
            white = dot(basis.mT, directions)
            variance = variability.moments(white[None])[1][0]
            truth = (dot(white, variability.truth) * white).sum((-2, -1))
            left = q * (q + 1) / xp.where(variance > 0, variance, 1) - (q - 1)
            return xp.where((q > 1) & (left < 1), left, _allowing_for_bias(left, q, truth)) + (q - 1)

        return _least([each(variability) for variability in self.variabilities], self.most_df)

    def for_a_batch(self, length: int) -> "Sandwich":
        """Return the smaller of its forms, in one shape for all members of up to `length` rows."""
        fold = folds(self.axes.shape[-1], length)
        return replaced(
            self, variabilities=tuple(own.folded() if fold else own.padded(length) for own in self.variabilities)
        )


def kept_numbers(rank: int, length: int, *, clustered: bool) -> int:
    """Count the numbers that a member of a batch keeps for one variability."""
    return 2 * rank**2 + (rank**4 if folds(rank, length) else length * (2 * rank + 3 if clustered else rank))


def folds(rank: int, length: int) -> bool:
    """Tell whether `Moments` are smaller than so many rows."""
    return rank <= min(math.cbrt(2 * length), MAX_FOLDED)


def is_seen(directions: Float[Array, "*B m r"], unseen: Array, tolerance: float = 0.0) -> Bool[Array, "*B m"]:
    """Tell whether residuals show all the variance of each direction, or all but this share of it."""
    directions = _unit(held(directions))
    share = (dot(directions, unseen) * directions).sum(-1)
    return ~(share > max(tolerance, float(np.finfo(share.dtype).eps) ** 0.6))


def degrees_of_freedom(directions: Array, variabilities: tuple[Variability, ...], most: Array, seen: Array) -> Array:
    """Return the degrees of freedom of each of the `directions` (..., m, r) that is `seen`."""
    xp, (*members, m, r) = namespace(directions), directions.shape
    tests = xp.moveaxis(_unit(directions), -2, 0)[..., None, :]
    wanted = np.flatnonzero(seen.reshape(-1, m).any(0) | (np.arange(m) == 0)) if xp is np else slice(None)

    def each(variability: Variability) -> Array:
        own = variability.folded() if m > 2 * r * r and r <= 2 * MAX_FOLDED else variability

        def ratio(tests: Array) -> Array:
            mean, variance = own.moments(tests)
            mean, truth = mean[..., 0, 0], (dot(tests, own.truth) * tests).sum((-2, -1))
            return _allowing_for_bias(2 * mean**2 / xp.where(variance > 0, variance, 1), mean, truth)

        return in_pieces(ratio, tests[wanted], own.cells)

    df = _least([each(variability) for variability in variabilities], most[None])
    if xp is np:
        df, found = np.ones((m, *members), df.dtype), df
        df[wanted] = found
    return xp.moveaxis(df, 0, -1)


def _least(found: list[Array], most: Array) -> Array:
    xp = namespace(most, *found)
    return xp.minimum(xp.maximum(xp.stack(found).min(0), LEAST_DF), most)


def _allowing_for_bias(df: Array, mean: Array, truth: Array) -> Array:
    """CR2 is unbiased for independent rows. Under a random effect it is not, if a large cluster carries a contrast."""
    xp = namespace(df)
    return lengthened(df, xp.maximum(truth / xp.where(mean > 0, (1 + TOLERATED_BIAS) * mean, np.inf), 1))


def lengthened(df: Array, ratio: Array) -> Array:
    """Return fewer degrees of freedom, whose 95% interval makes up for a variance too small by this `ratio`."""
    xp = namespace(df)
    # The logarithm of Student's 97.5% point over the normal one is close to `first / df + second / df**2`.
    first, second, inverse = 1.21, 0.66, 1 / xp.maximum(df, 1)
    excess = first * inverse + second * inverse**2 + xp.log(ratio) / 2
    return (first + xp.sqrt(first**2 + 4 * second * excess)) / (2 * excess)


def pad_rows(rows: Array, length: int) -> Array:
    """Add rows of zeros, up to this length."""
    return namespace(rows).pad(rows, [(0, 0)] * (rows.ndim - 2) + [(0, max(length - rows.shape[-2], 0)), (0, 0)])


def _outer(first: Array, second: Array) -> Array:
    """Return `first @ second.mT`. For stacks of single rows, a call to BLAS for each would be slower."""
    if namespace(first, second) is np and first.shape[-2] == 1:
        return np.einsum("...r,...r->...", first, second)[..., None]
    return dot(first, second.mT)


def _unit(directions: Array) -> Array:
    """Scale directions so that their fourth powers cannot overflow. What is not finite becomes 0."""
    xp = namespace(directions)
    directions = xp.where(xp.isfinite(directions), directions, 0)
    reach = xp.abs(held(directions)).max(-1, keepdims=True)
    return directions / xp.where(reach > 0, reach, 1)
