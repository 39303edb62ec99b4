"""The verb `scan`, which makes one fit for each of many extra columns."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax.sharding import Mesh

from jaxreg.arrays import Array, fresh, masked, namespace
from jaxreg.backend import check_room
from jaxreg.design import SharedDesign
from jaxreg.execution import tiles
from jaxreg.execution.blas import MIN_LIMITED_CELLS
from jaxreg.execution.executors import NumPy, choose
from jaxreg.execution.single import solve_one
from jaxreg.fitting.layouts import Stack, in_order
from jaxreg.fitting.mesh import takes_a_mesh
from jaxreg.fitting.result import Fit
from jaxreg.inputs.candidates import Candidates
from jaxreg.inputs.data import Missing, WeightKind
from jaxreg.inputs.frames import column
from jaxreg.inputs.mode import Mode, in_numpy_on_a_cpu
from jaxreg.inputs.prepare import prepare
from jaxreg.models.families.base import GLM
from jaxreg.models.families.multinomial import Multinomial
from jaxreg.models.model import Model
from jaxreg.models.penalties import Firth
from jaxreg.solvers import added_variable, plan
from jaxreg.solvers.plan import Route, Spec
from jaxreg.solvers.problem import Problem, Status
from jaxreg.solvers.weighted_design import WeightedDesign
from jaxreg.statistics.corrections import has_failed
from jaxreg.statistics.effects import Effects
from jaxreg.statistics.linearised import Linearised
from jaxreg.statistics.screening import corrected
from jaxreg.statistics.stacking import scan_stacked
from jaxreg.statistics.uncertainty import Dispersion, Method, refuse_penalties

Kind = Literal["saddlepoint", "wald", "lr", "score"]


@takes_a_mesh
@in_numpy_on_a_cpu
def scan(
    model: Model,
    X: Any,
    y: Any = None,
    candidates: Any = None,
    *,
    test: Kind | None = None,
    missing_code: float | None = None,
    dispersion: Dispersion = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: Missing = "raise",
    weight_kind: WeightKind = "prior",
    mesh: Mesh | None = None,
) -> Effects:
    """Add each candidate in turn to the model, and test it. The other arguments and the errors are those of `infer`.

    Args:
        X: (n, p), the covariates that every fit has; None for none.
        candidates: (n, m) of any numeric type: an array, a memmap, a sparse matrix, a dataframe, or names of columns of
            X. A NaN leaves its row out of that candidate's fit alone.
        test: "saddlepoint", the default, fits each candidate. It keeps Wald's test where that is accurate, and takes a
            saddlepoint tail of the score for the rest, such as rare or separated candidates. "score" has the same
            safeguard but fits nothing more, and so is far faster; its `coef` is one Newton step. "wald" and "lr" are
            the plain tests of `infer` and `compare`. Under `Firth()`, the penalised "lr" takes the place of
            Wald's test in the default.
        missing_code: A value that stands for NaN, as integer candidates need.
        mesh: The devices to spread the candidates over, as in `fit_many`.

    Example:
        >>> effects = jaxreg.scan(jaxreg.Model(jaxreg.Binomial()), covariates, y, genotypes)
        >>> hits = effects.pvalues < 5e-8
    """
    if candidates is None:
        raise ValueError("scan needs candidates, with a column for each fit")
    X = np.empty((np.shape(candidates)[0], 0)) if X is None else X
    inputs = prepare(model, X, y, weights, offset, exposure, missing, candidates=candidates)
    data, schema = inputs.data, inputs.schema
    candidates = column(X, [candidates]) if isinstance(candidates, str) else inputs.labels["candidates"]
    source = Candidates.of(candidates, data.X.shape[1], missing_code)
    test = _choose_test(model, test)
    first_stage: Kind = ("lr" if isinstance(model.penalty, Firth) else "wald") if test == "saddlepoint" else test
    first_stage = "wald" if model.family.quadratic else first_stage  # for least squares, all are one
    method = Method.of(model, data, dispersion, weight_kind)
    arrays = (source.source,) if isinstance(source.source, jax.Array) else ()
    with inputs.entered(arrays=arrays, blas_cells=MIN_LIMITED_CELLS) as mode:
        problem = inputs.problem(mode)
        check_room(source.size, 16, on_host=mode.on_host)
        near = Linearised.of(problem, data, schema, mode, repeats=method.repeats)
        if method.estimated and not mode.traced and near.rounding((near.pearson() ** 2).sum()):
            raise ValueError("y is constant, or the covariates fit it exactly, so no candidate can explain more of it")
        effects = _Scan(near, problem, source, method, mode, first_stage).run()
        return dataclasses.replace(
            effects,
            labels=source.labels,
            classifier=near.fit.label if schema.classes else "",
            corrected=corrected(effects, near, source, method, mode) if test in ("saddlepoint", "score") else None,
            counted=has_failed(effects.status),
        )


def _choose_test(model: Model, test: Kind | None) -> Kind:
    family, firth = model.family, isinstance(model.penalty, Firth)
    if not firth:
        refuse_penalties("scan", model)
    if isinstance(family, Multinomial):
        raise ValueError("scan tests one coefficient, and a multinomial has several; use infer_many with reduced=")
    if test not in (None, *get_args(Kind)):
        raise ValueError(f"test must be one of {list(get_args(Kind))}, got {test!r}")
    if test in ("lr", "score") and not isinstance(family, GLM):
        raise ValueError(
            f"{family.label} is a loss and not a distribution, so it has only the 'wald' test and 'saddlepoint'"
        )
    if test == "score" and firth:
        raise ValueError("a score test fits no candidate, so it has no use for Firth(); drop the penalty")
    return test or "saddlepoint"


@dataclasses.dataclass(frozen=True)
class _Scan:
    near: Linearised  # the fit without a candidate
    problem: Problem
    candidates: Candidates
    method: Method
    mode: Mode
    test: Kind

    def run(self) -> Effects:
        members, firth = np.arange(self.candidates.size, dtype=np.int32), self.problem.firth
        routes = plan.plan(Spec.of(self.problem, "score scan" if self.test == "score" else "scan"))
        shared = [route for route in routes if route in (Route.PROJECTION, Route.ADDED_VARIABLE)]
        # Only the stacked fits have derivatives, and tell under a trace why they failed.
        if not shared or (self.mode.traced and not firth):
            return self._stacked(members)
        effects = self._shared(members, shared[0])
        if self.mode.traced:
            return effects
        for route in shared[1:]:
            effects = self._redone(effects, lambda members, route=route: [(members, self._shared(members, route))])
        if firth:
            return self._redone(
                effects, lambda members: [(one, self._on_its_own_rows(one)) for one in members[:, None]]
            )
        return self._redone(effects, lambda members: [(members, self._stacked(members))])

    def _redone(self, effects: Effects, again: Callable[..., list[tuple[np.ndarray, Effects]]]) -> Effects:
        if not len(pending := np.flatnonzero(effects.status == Status.NOT_CONVERGED.value)):
            return effects
        return in_order([(np.arange(len(effects)), effects), *again(pending)], len(effects))

    def _shared(self, members: np.ndarray, route: Route) -> Effects:
        """XLA's tiles are cut for all the candidates, so that how many these are compiles nothing."""
        linear, size = route is Route.PROJECTION, self.candidates.size
        base = self._base(refitted=not linear)
        work = plan.work_of(route, self.problem, len(members))
        portable = self.mode.on_host and self.problem.dtype == np.float64
        executor = choose(base, work, 1 if self.mode.traced else size, program=(route, self.test), portable=portable)
        plan.log(route, executor.name, len(members))
        base = executor.place(fresh(base), whole=True)
        function, options = (added_variable.project, {}) if linear else (added_variable.refit, {"test": self.test})

        def solve(places: Array) -> added_variable.Added:
            own = fresh(self.candidates.take(namespace(places).asarray(members)[places]))
            added = executor.call(function, own, shared=(base,), axis=1, **options)
            return added if self.mode.on_host else executor.fetch(added, (self.problem, self.candidates.source))

        each = self.problem.n_rows * (4 if linear else 48)
        if isinstance(executor, NumPy):
            width = max(tiles.numpy_width(each, len(members), executor.threads), 2)
        else:
            width = executor.width(tiles.width_for(each, size if self.mode.traced else executor.share))
        return self._effects(Stack(len(members), self.mode).walk(solve, each // 16, width=width))

    def _effects(self, added: added_variable.Added) -> Effects:
        xp = self.mode.xp
        ok = (added.status == Status.OK.value) & (added.precision > 0)
        separated = added.status == Status.SEPARATED.value
        df = added.n_rows - self.near.rank - (ok | separated).astype(added.n_rows.dtype)
        scale = masked(df > 0, added.squares / df) if self.method.estimated else self.method.fixed_dispersion
        root = None
        if self.test == "lr":
            root = masked(ok | separated, xp.sign(added.gain) * xp.sqrt(xp.abs(added.gain) / scale))
        coef = masked(ok, added.coef)
        se = masked(ok, xp.sqrt(scale / added.precision))
        return Effects(coef, se, root, df if self.method.estimated else None, added.n_rows, added.status, None)

    def _rows(self, values: Array, fill: float = 0) -> Array:
        return self.near.sample.spread_over(values, self.problem.n_rows, fill)

    def _base(self, *, refitted: bool) -> added_variable.Base:
        xp, near = self.mode.xp, self.near
        working = self._rows(near.working)
        residuals = self._rows(near.terms.residuals)
        information, counts = working.sum(), self._rows(near.sample.counts)
        rows, share = self._rows(near.design) * xp.sqrt(information), working / information
        family = self.problem.family
        problem = tiles.with_tolerance(self.problem, batch=True).replace(
            X=xp.zeros((1, len(rows), 0), rows.dtype),
            y=self._rows(near.sample.y, family.typical_mean)[None],
            weights=self._rows(near.sample.weights)[None],
            offset=self._rows(near.eta)[None],
            start=xp.zeros((1, rows.shape[1] + 1), rows.dtype),
            origin=None,
            features=None,
            intercept=False,
        )
        ends = xp.cumsum(counts)
        anchors = xp.searchsorted(ends, ends[-1] * xp.asarray([0.25, 0.5, 0.75], ends.dtype)).astype(np.int32)
        return added_variable.Base(
            problem=problem,
            design=SharedDesign.for_many(rows, pairs=refitted),
            design32=SharedDesign.for_many(rows.astype(np.float32), pairs=True) if refitted and family.tame else None,
            weighted=xp.vstack([rows.T, residuals[None]]) * share[None],
            longest=xp.square(rows).sum(1).max(),
            dropped=~rows.any(0)[:, None],
            norm_weights=share[:, None],
            residuals=residuals[:, None],
            counts=counts[:, None],
            information=information,
            dispersed=xp.asarray(self.method.estimated),
            anchors=anchors if self.problem.intercept else None,
        )

    def _stacked(self, members: np.ndarray) -> Effects:
        design = self._rows(self.near.sample.columns[:, int(self.problem.intercept) :])[None]
        problem = self.problem.replace(X=design, origin=None, features=None)
        return scan_stacked(problem, self.candidates, members, self.method, self.test, self.mode)

    def _on_its_own_rows(self, member: np.ndarray) -> Effects:
        """Make Firth's fit of one candidate, from the null fit to the rows that it has, which may lack a level."""
        own = self.mode.cast(self.candidates.take(member))
        problem = self.problem.replace(weights=self.mode.xp.where(own.T == own.T, self.problem.weights, 0))
        fit = Fit.from_solution(solve_one(problem), problem, self.near.fit.schema, 0)
        near = Linearised.at(fit, WeightedDesign.of(problem, repeats=self.method.repeats))
        return dataclasses.replace(self, near=near, problem=problem, candidates=Candidates(own, None, None))._shared(
            0 * member, Route.ADDED_VARIABLE
        )
