"""Penalties that act on each coefficient alone: the lasso, a ridge term and bounds."""

from collections.abc import Callable
from typing import NamedTuple

from jax.typing import DTypeLike

from jaxreg.array_api import xp
from jaxreg.arrays import Array, Float
from jaxreg.linalg.products import matmul

Map = Callable[[Array], Array]


class Prox(NamedTuple):
    """A penalty's proximal map, for steps measured in a unit that float32 can hold."""

    apply: Callable[[Array, Array], Array]  # to the end of a gradient step, and where that began
    stiffness: Array  # from a change in such a step to one in the KKT residual
    to_step: Map  # back in the coefficients' own units, and exactly onto a kink


class Separable(NamedTuple):
    """A penalty on standard coefficients."""

    l1: Float[Array, "#k #B"]
    l2: Float[Array, "#k #B"]
    bounds: tuple[Float[Array, "#k #B"], Float[Array, "#k #B"]] | None

    def residual(self, coef: Array, gradient: Array) -> Array:
        """Return the KKT residual: how steeply the objective falls along each coefficient."""
        return xp.abs(self.steepest(coef, gradient))

    def steepest(self, coef: Array, gradient: Array) -> Array:
        """Return the least subgradient, which is the `residual` with its sign."""
        up, down = self._slopes(coef, gradient + self.l2 * coef)
        return xp.minimum(up, 0) - xp.minimum(down, 0)

    def slope(self, coef: Array, move: Array) -> Array:
        return (self.l1 * xp.sign(xp.where(coef == 0, move, coef)) + self.l2 * coef) * move

    def confined(self, coef: Array, slope: Array, goal: Array) -> Array:
        """Move `coef` towards `goal` without passing 0 or a bound, or leaving one against its `slope`."""
        goal = xp.where(self.stopped(coef) & ((goal - coef) * slope >= 0), coef, goal)
        goal = xp.where((self.l1 > 0) & (goal * coef < 0), 0, goal)
        return goal if self.bounds is None else xp.clip(goal, *self.bounds)

    def prox(self, origin: Array, gradient: Array, unit: Array, lipschitz: Array, dtype: DTypeLike) -> Prox:
        """Return the map for steps from `origin`, where the loss has `gradient`, in units of `unit / lipschitz`."""
        sign = xp.sign(origin)
        length = xp.where(unit < xp.inf, unit / lipschitz, 0)
        slope = gradient + self.l2 * origin + self.l1 * sign
        stops = [xp.zeros_like(origin), *(self.bounds or ())]
        parts = (
            (slope - self.l1 * (1 + sign)) / unit,
            (slope + self.l1 * (1 - sign)) / unit,
            1 + self.l2 / lipschitz,
            *(
                xp.where(length > 0, (stop - origin) / length, far)
                for stop, far in zip(stops, (1, -1, 1), strict=False)
            ),
        )
        left, right, stiffness, *marks = (xp.broadcast_to(part, origin.shape).astype(dtype) for part in parts)

        def apply(target: Array, _: Array) -> Array:
            step = xp.clip(marks[0], (target - right) / stiffness, (target - left) / stiffness)
            return step if self.bounds is None else xp.clip(step, *marks[1:])

        def to_step(found: Array) -> Array:
            step = found.astype(origin.dtype) * length
            for stop, mark in zip(stops, marks, strict=True):
                step = xp.where(found == mark, stop - origin, step)
            return step

        return Prox(apply, stiffness, to_step)

    def finish(self, block: Map, coef: Array, gradient: Array, n_rows: int) -> tuple[Array, Array]:
        """Minimise exactly a quadratic with `gradient` at `coef` (k, 1), whose Hessian is `block(columns)`.

        It has no more active columns than rows. So on wide data only that many, and a margin, take part.
        Also return an estimate of the active columns' condition number, which is infinite if they are collinear.
        """
        gradient = gradient + self.l2 * coef
        excess = -xp.minimum(*self._slopes(coef, gradient))
        priority = xp.where(self.stopped(coef), excess, xp.abs(gradient).max() + xp.abs(coef))
        columns = xp.top_k(priority[:, 0], min(len(coef), n_rows + n_rows // 4 + 16))[1]

        def chosen(part: Array) -> Array:
            return xp.broadcast_to(part, coef.shape)[columns, 0]

        bounds = self.bounds and (chosen(self.bounds[0]), chosen(self.bounds[1]))
        own = Separable(chosen(self.l1), chosen(self.l2), bounds)
        hessian = block(columns)
        top = xp.diagonal(hessian).max(keepdims=True)
        damping = (64 + 4 * len(columns)) * xp.finfo(coef.dtype).eps * top
        best, pivot = own._walk(hessian + xp.diag(own.l2 + damping), chosen(coef), chosen(gradient))
        return xp.set_at(coef, (columns, 0), best), xp.where(pivot < 8 * damping, xp.inf, top / pivot)

    def _slopes(self, coef: Array, gradient: Array) -> tuple[Array, Array]:
        """Return the objective's slopes as each coefficient moves up and as it moves down."""
        up = gradient + xp.where(coef >= 0, self.l1, -self.l1)
        down = xp.where(coef > 0, -self.l1, self.l1) - gradient
        if self.bounds is None:
            return up, down
        return xp.where(coef >= self.bounds[1], xp.inf, up), xp.where(coef <= self.bounds[0], xp.inf, down)

    def stopped(self, coef: Array) -> Array:
        at_kink = (coef == 0) & (self.l1 > 0)
        return at_kink if self.bounds is None else at_kink | (coef <= self.bounds[0]) | (coef >= self.bounds[1])

    def _walk(self, hessian: Array, start: Array, start_gradient: Array) -> tuple[Array, Array]:
        """Use Osborne's method: go to the active set's minimum, dropping any column that stops, and add the best."""
        low, high = self.bounds or (xp.full_like(start, -xp.inf), xp.full_like(start, xp.inf))
        noise = 8 * xp.finfo(start.dtype).eps * self.l1

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            coef, _, arrived, _, count = state
            gradient = start_gradient + matmul(hessian, coef - start)
            up, down = self._slopes(coef, gradient)
            active = ~self.stopped(coef)
            excess = xp.where(active, 0, -xp.minimum(up, down) - noise)
            entering = arrived & (excess > 0) & (xp.arange(len(coef)) == xp.argmax(excess))
            active = active | entering

            active_block = xp.where(active[:, None] & active[None], hessian, xp.eye(len(coef), dtype=coef.dtype))
            factor = xp.cholesky(active_block)
            step = -xp.cho_solve(factor, xp.where(active, xp.where(up < down, up, -down), 0))
            pivot = xp.where(active, xp.square(xp.diagonal(factor)), xp.inf).min()
            positive = xp.where(coef == 0, up < down, coef > 0)
            stop = xp.where(step > 0, high, low)
            stop = xp.where((self.l1 > 0) & (positive == (step < 0)), xp.clip(0 * coef, low, high), stop)
            room = xp.where(step == 0, xp.inf, (stop - coef) / step)
            length = xp.minimum(room.min(), 1)
            moved = xp.where(room <= length, stop, coef + length * step)
            reliable = xp.isfinite(moved).all()
            steepest = xp.minimum(*self._slopes(moved, gradient + matmul(hessian, moved - coef)))
            optimal = (length == 1) & xp.all(~self.stopped(moved) | (steepest >= 0)) | (arrived & ~entering.any())
            return xp.where(reliable, moved, coef), pivot, length == 1, reliable & (length > 0) & ~optimal, count + 1

        state = (start, xp.ones((), start.dtype), xp.asarray(False), xp.asarray(True), xp.int32(0))
        coef, pivot, *_ = xp.while_loop(lambda state: state[3] & (state[4] < 4 * len(start) + 20), advance, state)
        return coef, pivot
