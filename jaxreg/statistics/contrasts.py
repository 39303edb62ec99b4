"""Tests of linear combinations of the coefficients: of one, with its estimate, or of several at once."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.arrays import Array, Float, masked, namespace, with_rank
from jaxreg.distributions import Test
from jaxreg.linalg.products import dot
from jaxreg.linalg.roots import held, kept_orthonormal, row_lengths
from jaxreg.statistics.corrections import against, overruled
from jaxreg.statistics.effects import Effects, read_contrasts, read_values

if TYPE_CHECKING:
    from jaxreg.statistics.inference import Inference


def wald(table: "Inference", contrasts: Any, value: Any) -> Test:
    """Compute `Inference.wald`."""
    xp = namespace(table.root)
    matrix = read_contrasts(contrasts, table.fit, table.root)
    estimates, root, known = _combined(table, matrix)
    se, eps = xp.linalg.norm(held(root), axis=-1), float(np.finfo(table.root.dtype).eps)
    se = xp.where(se > 0, se, 1)
    values = with_rank(read_values(value, contrasts, table.fit, matrix), estimates.ndim)
    gaps = (estimates - values) / se
    root = xp.nan_to_num(root / se[..., None])
    left, singular, _ = xp.linalg.svd(held(root), full_matrices=False)
    kept = singular > eps**0.5 * singular[..., :1]  # a contrast may repeat others
    basis = kept_orthonormal(left / xp.where(kept, singular, np.inf)[..., None, :], root.mT)
    chi2 = xp.square((gaps[..., None] * basis).sum(-2)).sum(-1)
    # A covariance of too low a rank, as from few clusters, cannot judge all that was asked.
    scaled = with_rank(matrix, root.ndim) * xp.nan_to_num(table._flat(table._se), nan=1)[..., None, :] / se[..., None]
    singular = xp.linalg.svd(held(xp.nan_to_num(scaled)), compute_uv=False)
    known = known.all(-1) & kept.any(-1) & ((singular > eps**0.5 * singular[..., :1]).sum(-1) <= kept.sum(-1))
    df, df_resid = xp.maximum(kept.sum(-1), 1).astype(se.dtype), table.df
    if table.sandwich is not None or table.profile is not None:  # with contrasts that are independent, or 0
        directions = dot(basis.mT, xp.nan_to_num(_directions(table, matrix) / se[..., None]))
    if table.profile is not None:
        chi2 = table.profile.ratio(directions, masked(known, (gaps[..., None] * basis).sum(-2)))
    elif table.sandwich is not None and table.sandwich.variabilities:
        wishart = table.sandwich.joint_df(directions)
        known &= wishart > df - 1
        df_resid = xp.where(known, wishart - df + 1, 1)[()]
        chi2 = chi2 * df_resid / (df_resid + df - 1)
    if table.sandwich is not None and table.n_clusters is not None:
        known &= df <= table.sandwich.most_df
    chi2 = xp.where(known, chi2, np.nan)[()]
    if len(matrix) == 1 and (corrected := _corrected(table, matrix[0])) is not None:
        corrected = against(values[..., 0], estimates[..., 0], corrected, chi2, df_resid)
        chi2 = overruled(chi2, corrected, xp.square)
        df_resid = None if df_resid is None else overruled(df_resid, corrected, lambda _: np.inf)
    return Test.of(chi2, df, df_resid)


def effect(table: "Inference", contrast: Any) -> Effects:
    """Compute `Inference.contrast`."""
    matrix = read_contrasts(contrast, table.fit, table.root)
    if len(matrix) != 1:
        raise ValueError(f"contrast takes one contrast, not {len(matrix)}; wald tests several at once")
    estimate, root, known = _combined(table, matrix)
    coef, se = (masked(known, part)[..., 0][()] for part in (estimate, row_lengths(root)))
    df, ratio = table.df, None
    if table.profile is not None:
        ratio = table.profile.signed_roots(_directions(table, matrix), coef[..., None])[..., 0][()]
    elif table.sandwich is not None and table.sandwich.variabilities:
        df = table.sandwich.df(_directions(table, matrix))[..., 0][()]
    fit, corrected = table.fit, _corrected(table, matrix[0])
    classifier = fit.label if fit.schema.classes else ""
    return Effects(coef, se, ratio, df, table.n_rows, fit.status, fit.schema.members, classifier, corrected)


def _corrected(table: "Inference", contrast: Float[Array, " k"]) -> Array | None:
    """Return a coefficient's corrected deviate if the contrast is a multiple of that one, and otherwise NaN."""
    if table.corrected is None:
        return None
    signs, used = namespace(contrast).sign(contrast), contrast != 0
    return table.corrected[..., used.argmax()] * masked(used.sum() == 1, signs.sum())


def _combined(table: "Inference", matrix: Array) -> tuple[Array, Array, Array]:
    """Return the contrasts (..., c), their covariance's root (..., c, r), and whether the data determine them."""
    fit, eps = table.fit, float(np.finfo(table.root.dtype).eps)

    def ignores(change: Array) -> Array:
        xp, change = namespace(change, matrix), table._flat(change)
        return xp.abs(dot(change, matrix.T)) <= eps**0.5 * dot(xp.abs(change), xp.abs(matrix).T)

    usable, known = fit.ok, ignores(fit.null_vector)
    if table.undetermined is not None and fit.centred is None:
        usable, known = usable | table.undetermined.any(-1), known & ignores(table.undetermined)
    known = masked(usable, known, False)
    if table.sandwich is not None:
        known &= table.sandwich.sees(_directions(table, matrix))
    root = dot(with_rank(matrix, table.root.ndim), table.root)
    return dot(table._flat(masked(usable, fit.last, 0)), matrix.T), root, known


def _directions(table: "Inference", matrix: Array) -> Array:
    return dot(with_rank(matrix, table.root.ndim), table._axes)
