"""Every choice of route, of method within a route and of executor, with its threshold and the reason for it.

`plan` maps a description of a job to a chain of routes. Each route checks its own answers, and hands on the members
that it did not settle. The chain always ends in the fallback, which solves a member or says why it cannot.
"""

import enum
import functools
import logging
import math
from typing import Literal, NamedTuple

import numpy as np

from jaxreg import backend
from jaxreg.design import MAX_PAIRED
from jaxreg.models.families.robust import Huber, Quantile
from jaxreg.solvers.problem import Problem

logger = logging.getLogger("jaxreg")

LARGE_CELLS = 2**20  # A design of this many is too costly to copy, and outweighs a call's fixed costs.
MAX_SINGLY = 16  # So few members of a large design would not repay preparing it to be shared.
MAX_OWN_HESSIAN = 32  # Beyond so many coefficients, proximal steps on a tile's mean Hessian beat one for each member.
MAX_HESSIAN_SIDE = 5000  # A larger Hessian takes too long to factorise, so its model is solved without one.
MAX_GRAM_COLUMNS = 300  # Beyond these, one lasso's Gram matrix costs more than its working set.
MIN_WORKING_COLUMNS = 200  # Beyond these, or half the rows, a GLM's lasso path is faster on working sets.
MIN_BLAS_COLUMNS = 100  # Beyond these, a Hessian that BLAS takes and the working set keeps outruns the batched route.
MAX_NESTED_COLUMNS = (
    32  # Gram-Schmidt reads a tile's columns twice for each, which wider tiles could not keep in cache.
)
MIN_FLOAT32_CELLS = 2**14  # Below this, a lone fit's time goes to making calls, so a float32 copy saves nothing.
MIN_FISTA_FITS = 12  # Fewer active sets than these are solved exactly sooner than FISTA is set going.
MAX_FISTA_CONDITION = 1e3  # On a worse Gram matrix, FISTA takes longer than exact pivoting.
SAMPLED_ROWS = 2000  # These show a design's conditioning well enough to choose a route.
WARM_START_STRIDE = 8  # Along a path, one strength in so many is solved cold, and starts its neighbours.


class Route(enum.Enum):
    """A way of solving. The first six need NumPy, since their shapes change as they go."""

    GRAM = "Gram matrix"
    WORKING_SET = "working set"
    SVD = "ridge SVD"
    ROW_SPACE = "row space"
    BAND = "quantile band"
    NORMAL_EQUATIONS = "normal equations"
    GRAM_SCHMIDT = "Gram-Schmidt"
    PROJECTION = "projection"
    ADDED_VARIABLE = "added variable"
    BATCHED = "batched"
    INTERIOR_POINT = "interior point"
    FALLBACK = "fallback"


HOST_ROUTES = frozenset(list(Route)[:6])

Task = Literal["fit", "path", "table", "degrees", "scan", "score scan"]
"""A "table" is a fit that inference follows, or one for each group. "degrees" are polynomials on drawn designs."""


class Spec(NamedTuple):
    """What the choice of routes depends on."""

    task: Task
    batch: bool
    n_rows: int
    n_columns: int
    large: bool
    accelerated: bool  # whether it is so large that an accelerator beats any of the host's routes
    on_host: bool  # whether NumPy holds the data, in float64
    automatic: bool  # whether the model leaves the choice of solver open
    family: Literal["least squares", "regular", "quantile", "Huber", "other"]
    l1: bool
    l2: Literal[None, "uniform", "partial"]
    bounds: Literal[None, "signs", "any"]
    groups: bool
    firth: bool
    proximal: bool
    descent: bool
    collinear: bool  # judged only where it decides the route

    @classmethod
    def of(cls, problem: Problem, task: Task = "fit", *, batch: bool = False) -> "Spec":
        """Describe a problem, or a batch of its kind. Only the host's numbers are read, as others may be traced."""
        family, l2, bounds = problem.family, problem.l2, problem.bounds
        on_host = isinstance(problem.start, np.ndarray) and problem.dtype == np.float64
        uniform = on_host and l2 is not None and len(l2) == 1 and l2[0, problem.intercept : problem.n_columns].all()
        signs = on_host and all(((bound == 0) | np.isinf(bound)).all() for bound in bounds or ())
        kind = "least squares" if family.quadratic else "regular" if family.regular else "other"
        kind = "quantile" if isinstance(family, Quantile) else "Huber" if isinstance(family, Huber) else kind
        return cls(
            task=task,
            batch=batch,
            n_rows=problem.n_rows,
            n_columns=problem.n_columns,
            large=is_large(problem),
            accelerated=is_for_an_accelerator(problem),
            on_host=on_host,
            automatic=problem.automatic,
            family=kind,  # type: ignore[arg-type]
            l1=problem.l1 is not None,
            l2=None if l2 is None else "uniform" if uniform else "partial",
            bounds=None if bounds is None else "signs" if signs else "any",
            groups=problem.groups is not None,
            firth=problem.firth,
            proximal=problem.proximal,
            descent=problem.descent is not None,
            collinear=on_host and task == "path" and kind == "regular" and _is_collinear(problem),
        )

    @property
    def unpenalised(self) -> bool:
        return not (self.l1 or self.l2 or self.bounds)

    @property
    def ridge(self) -> bool:
        """Whether the penalty is one ridge term that spares no column."""
        return self.l2 == "uniform" and not (self.l1 or self.bounds)


def _is_collinear(problem: Problem) -> bool:
    """Tell from a sample of the rows whether a narrow lasso's columns are too much alike for proximal steps."""
    if problem.l1 is None or problem.X.shape[2] > MIN_WORKING_COLUMNS:
        return False
    with np.errstate(all="ignore"):
        rows = np.nan_to_num(problem.X[0, :: problem.n_rows // SAMPLED_ROWS + 1].astype(float))
        rows -= rows.mean(0)
        rows /= np.linalg.norm(rows, axis=0)
        rows = rows[:, np.isfinite(rows).all(0)]
        values = np.linalg.eigvalsh(rows.T @ rows)
    return bool(len(values) and values[-1] > MAX_FISTA_CONDITION * values[0])


@functools.lru_cache(maxsize=256)
def plan(spec: Spec) -> tuple[Route, ...]:
    """Return the routes to try, in order."""
    if spec.task in ("scan", "score scan"):
        first = _scan_routes(spec)
    elif spec.task == "table":
        direct = spec.family == "least squares" and spec.unpenalised and not spec.descent
        first = {Route.NORMAL_EQUATIONS: spec.on_host and direct and spec.n_columns <= spec.n_rows}
    elif spec.on_host and spec.automatic and not spec.groups and spec.bounds != "any":
        first = {"fit": _single_routes, "path": _path_routes, "degrees": _degree_routes}[spec.task](spec)
    else:
        first = {}
    # As Huber's scale nears zero its loss gets a kink, which stops Newton's steps but not an interior point's.
    kinked = spec.family == "Huber" and spec.batch and spec.automatic and spec.on_host and _can_batch(spec)
    chain = first | {Route.BATCHED: _can_batch(spec), Route.INTERIOR_POINT: kinked, Route.FALLBACK: True}
    return tuple(route for route, suits in chain.items() if suits)


def _single_routes(spec: Spec) -> dict[Route, bool]:
    n, k = spec.n_rows, spec.n_columns
    if spec.batch or spec.accelerated:
        return {}
    # A fit to n columns in place of k pays once k is well above n.
    wide = k > 1.25 * n + 16
    dense = spec.family == "regular" and spec.large and MIN_BLAS_COLUMNS < k < n and not spec.firth
    working = (spec.l1 or dense) and not spec.bounds and spec.family in ("least squares", "regular")
    gram = spec.family == "least squares" and (not wide if spec.l2 else k <= n)
    return {
        Route.ROW_SPACE: wide and spec.ridge,
        Route.GRAM: gram and (k <= MAX_GRAM_COLUMNS or not working),
        Route.BAND: spec.family == "quantile" and spec.unpenalised and spec.large,
        Route.WORKING_SET: working,
    }


def _path_routes(spec: Spec) -> dict[Route, bool]:
    n, k, squares = spec.n_rows, spec.n_columns, spec.family == "least squares"
    hard = spec.family == "regular" and (spec.collinear or k > min(n // 2, MIN_WORKING_COLUMNS))
    return {
        Route.GRAM: spec.l1 and squares and k < n,
        Route.WORKING_SET: spec.l1 and (squares or hard) and not spec.bounds,
        Route.SVD: squares and spec.ridge,
    }


def _degree_routes(spec: Spec) -> dict[Route, bool]:
    narrow = spec.n_columns <= MAX_NESTED_COLUMNS
    return {Route.GRAM_SCHMIDT: spec.family == "least squares" and spec.unpenalised and narrow}


def _scan_routes(spec: Spec) -> dict[Route, bool]:
    """A score test needs Newton's method only for a candidate whose gaps move the null fit."""
    linear = spec.family == "least squares" or spec.task == "score scan"
    refitted = spec.family == "regular" or (spec.task == "score scan" and spec.family == "least squares")
    return {Route.PROJECTION: linear, Route.ADDED_VARIABLE: refitted}


def _can_batch(spec: Spec) -> bool:
    """One lasso is as fast in the fallback. A smooth problem needs a Hessian that is regular, and not huge."""
    if spec.descent:
        return False
    if spec.proximal:
        return spec.batch or spec.groups
    return spec.n_columns <= spec.n_rows or (spec.l2 is not None and not _dwarfs(spec.n_columns, spec.n_rows))


def log(route: Route, executor: str, members: int, among: int = 0) -> None:
    """Say which route is run for how many members; and `among` how many, if an earlier route has settled the rest."""
    logger.debug("%s on %s: %d%s", route.value, executor, members, f" of {among}" if among else "")


# Choices within the routes.


def is_direct(problem: Problem, n_rows: int = 0) -> bool:
    """Tell whether a table's plan begins with the normal equations, for members of at most so many rows."""
    spec = Spec.of(problem, "table")._replace(n_rows=n_rows or problem.n_rows)
    return problem.tol is None and plan(spec)[0] is Route.NORMAL_EQUATIONS


def is_large(problem: Problem) -> bool:
    return problem.n_rows * problem.X.shape[2] >= LARGE_CELLS


def is_for_an_accelerator(problem: Problem) -> bool:
    """Tell whether a device should also take the small steps of preparing and of the fallback, which suit a CPU."""
    return is_large(problem) and backend.current().accelerated


def is_wide(problem: Problem) -> bool:
    """Tell whether a k by k matrix would dwarf the data."""
    return _dwarfs(problem.n_columns, problem.n_rows)


def _dwarfs(n_columns: int, n_rows: int) -> bool:
    return n_columns > max(3 * n_rows, 512)


def is_matrix_free(n_rows: int, n_columns: int, n_classes: int, *, proximal: bool) -> bool:
    """Tell whether products with X are cheaper than a Hessian, or the only way, if the model names no solver."""
    return (proximal and n_columns > 2 * n_rows) or (n_classes > 1 and n_columns * n_classes > MAX_HESSIAN_SIDE)


def for_a_path(problem: Problem) -> Problem:
    """Give a wide ridge path proximal steps, which share one Hessian where Newton's would take one for each member."""
    family = problem.family
    roomy = problem.n_coef > MAX_OWN_HESSIAN and family.tame and not (family.box or problem.has_unpenalised)
    if not (problem.automatic and roomy and problem.l1 is None and problem.l2 is not None):
        return problem
    return problem.replace(
        first_order=True, matrix_free=is_matrix_free(problem.n_rows, problem.n_columns, 1, proximal=True)
    )


def takes_own_hessians(problem: Problem) -> bool:
    """Tell whether the members of a shared design each take a Hessian, and do not make do with their mean."""
    if not problem.proximal or problem.interior:
        return True
    return not problem.matrix_free and (problem.n_coef <= MAX_OWN_HESSIAN or problem.has_unpenalised)


def pools_hessians(problem: Problem) -> bool:
    """A Hessian for each member is better while it is small, unless they would all be the same."""
    same = problem.family.quadratic and len(problem.weights) == 1
    return not problem.matrix_free and (same or problem.n_coef > MAX_OWN_HESSIAN)


def is_solved_singly(problem: Problem, size: int) -> bool:
    """Tell whether large members are better solved as single fits: too few to repay a shared design, or too wide."""
    if not is_large(problem) or backend.current().accelerated:
        return False
    wide = problem.n_columns > MAX_PAIRED and takes_own_hessians(problem)
    return size <= MAX_SINGLY or (wide and plan(Spec.of(problem))[0] in HOST_ROUTES)


def wants_pilot(tile: Problem, size: int) -> bool:
    """Tell whether members differ only in weights or penalty, so that one fit's answer is a good start for many."""
    iterative = tile.proximal or not tile.family.quadratic
    return len(tile.y) == len(tile.offset) == len(tile.start) == 1 and iterative and size > 2 * tile.size


def is_read_in_blocks(problem: Problem) -> bool:
    """Tell whether this is one large, long fit that needs nothing of its design but sums over blocks of rows."""
    by_sums = not (problem.proximal or problem.interior or problem.family.estimates or problem.features)
    return by_sums and is_large(problem) and problem.n_rows >= 20 * problem.n_coef and problem.size == 1


def starts_in_float32(problem: Problem, *, alone: bool = False) -> bool:
    if problem.interior:
        return preprocessed_size(problem) is not None
    worthwhile = problem.n_rows * problem.n_columns >= MIN_FLOAT32_CELLS or not alone
    return worthwhile and problem.family.tame and (problem.proximal or not problem.family.quadratic)


def band_size(n: int, k: int) -> float:
    """Count the rows that a smoothed quantile loss should have on its curved part. Fewer would slow Newton's method."""
    return max(6 * k, math.sqrt(n * k) / 2)


def preprocessed_size(problem: Problem) -> int | None:
    """Count the rows that Portnoy and Koenker's preprocessing keeps, or return None if to keep them all is as fast.

    A row's rank moves by about `sqrt(k * band / 3)` from the smoothed fit to the exact one.
    """
    n, k = problem.n_rows, problem.n_coef
    size = 16 * math.ceil(7.5 * math.sqrt(k * band_size(n, k) / 3) / 16)
    return size if isinstance(problem.family, Quantile) and problem.l1 is None and 3 * size <= n else None


# The choice of executor. It counts work and never reads a clock, so a script gives the same bits every time.


class Work(NamedTuple):
    """Seconds, as two cores of a recent server would take them."""

    saving: float  # by XLA over NumPy
    compiling: float


# After so many calls a job is in a loop, whose length might as well be of any order of magnitude. The expected wait
# is then least if what it would have saved so far counts several times over.
LOOP_CALLS, LOOP_FACTOR = 50, 4


# No estimate can foresee how many steps hard data will take, so those that NumPy has taken count as well.
STEP_SAVING = 8e-5


def pays_to_compile(saved: float, steps: int, calls: int, work: Work) -> bool:
    """Decide from the seconds that compiling would have `saved` in all the `calls` so far, this one included."""
    return (saved + STEP_SAVING * steps) * (LOOP_FACTOR if calls > LOOP_CALLS else 1) > work.compiling


def work_of(route: Route, problem: Problem, size: int, *, own_design: bool = False) -> Work:
    """Estimate a job of `size` members. Matrix products take as long on either executor, and so do not count."""
    family, rows = problem.family, problem.n_rows * problem.family.n_predictors
    if route is Route.FALLBACK:
        return Work(size * (4e-3 + 2e-7 * rows) * (4 if family.box or problem.proximal else 1), 3.5)
    if route is Route.GRAM:  # This is FISTA on all strengths together, against pivoting on one after another.
        return Work(size * problem.n_coef * 3e-7, 1.0)
    if route is Route.GRAM_SCHMIDT:
        return Work(size * rows * problem.n_coef**2 * 5e-10, 0.4)
    if route is Route.PROJECTION:
        return Work(size * rows * 1.5e-9, 0.6)
    per_row = 8e-9 if family.quadratic else 2e-8 if family.steady or family.robust else 2e-7
    per_row *= 10 if problem.interior else 3 if family.estimates or problem.firth or problem.proximal else 1
    per_row += 3e-8 if route is Route.ADDED_VARIABLE else 3e-9 * problem.n_columns * own_design
    per_call = 4e-3 if problem.interior or problem.proximal or family.estimates else 2e-3
    return Work(
        per_call + size * (1e-6 + rows * per_row), 2.5 if per_call > 2e-3 or route is not Route.BATCHED else 1.5
    )


def elementwise_work(cells: int, passes: int) -> Work:
    """Estimate a small program that NumPy runs as so many `passes` over its arrays, and XLA as a few."""
    return Work(passes * (cells * 2e-10 + 5e-7), 0.3)
