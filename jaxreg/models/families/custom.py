"""Families from a user's own function."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.array_api.jax_api import derivative
from jaxreg.arrays import Array, pytree, static
from jaxreg.models.families.base import ANY, Family


@pytree
class Custom(Family):
    """A smooth loss that is convex in the prediction, which is the linear predictor.

    Args:
        loss: A JAX function of two scalars, `loss(prediction, target)`; or `loss(prediction, target, params)`.
            Where it is not finite, the solver backs away.
        params: A pytree of numbers. Unlike values that the function closes over, these may be traced, and new
            ones compile nothing.
    """

    function: Callable[..., Array] = static()
    params: Any
    rank: int = static(repr=False)  # of the first of the params as it was given; any more axes are a batch's
    link = "identity"
    links: ClassVar = {"identity": ANY}

    def __init__(self, loss: Callable[..., Array], params: Any = None) -> None:
        if not callable(loss):
            raise ValueError(f"{type(self).__name__} needs a function, got {loss!r}")
        self.__dict__.update(function=loss, params=params, rank=np.ndim(next(iter(jax.tree.leaves(params)), 0)))

    def loss(self, eta: Array, y: Array) -> Array:
        return self._apply(eta, y)

    def curvature(self, eta: Array, y: Array) -> Array:
        # A robust loss has next to no curvature until the fit is near.
        return jnp.maximum(self.second_derivative(eta, y), 1e-3 * self.secant_curvature(eta, y))

    def outward(self, y: Array) -> Array:
        def falls(way: int) -> Array:
            far, near = (self.slope(jnp.full_like(y, way * eta), y) for eta in (jnp.finfo(y.dtype).max ** 0.25, 30))
            return (way * jnp.where(jnp.isnan(far), near, far) <= 0).astype(y.dtype)

        return falls(1) - falls(-1)

    @property
    def tame(self) -> bool:
        return False

    @property
    def portable(self) -> bool:
        return False

    def unbatched(self) -> Self:
        """Drop the leading axes that a batch has given the params."""
        extra = np.ndim(next(iter(jax.tree.leaves(self.params)), 0)) - self.rank
        return jax.tree.map(lambda leaf: leaf[(0,) * extra], self)

    def _apply(self, *arrays: Array) -> Array:
        """Apply the user's function to each element."""

        def scalar(params: Any, *values: Array) -> Array:
            result = jnp.asarray(self.function(*values) if params is None else self.function(*values, params))
            if result.shape:
                raise ValueError(
                    f"the function must return one number for each row, but gave shape {result.shape}. "
                    "For a batch of params, use jax.vmap"
                )
            return result.astype(values[0].dtype)

        params, leaves = self.params, jax.tree.leaves(self.params)
        batch = np.shape(leaves[0])[: np.ndim(leaves[0]) - self.rank] if leaves else ()
        shape = jnp.broadcast_shapes(batch, *(array.shape for array in arrays))
        if batch:
            params = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape + leaf.shape[len(batch) :]), params)
        for _ in shape:
            scalar = jax.vmap(scalar, (0 if batch else None, *[0] * len(arrays)))
        return scalar(params, *(jnp.broadcast_to(array, shape) for array in arrays))


@pytree
class ExponentialFamily(Custom):
    """The family whose log-density is `y * eta - log_partition(eta)`, plus terms in y alone.

    The loss is minus that. The linear predictor is the natural parameter, and `params` are as for `Custom`.
    """

    def __init__(self, log_partition: Callable[..., Array], params: Any = None) -> None:
        Custom.__init__(self, log_partition, params)

    def loss(self, eta: Array, y: Array) -> Array:
        return self._apply(eta) - y * eta

    def mean(self, eta: Array) -> Array:
        return derivative(self._apply, 1.0 * jnp.asarray(eta))

    def variance(self, eta: Array) -> Array:
        return derivative(self.mean, 1.0 * jnp.asarray(eta))

    def curvature(self, eta: Array, y: Array) -> Array:
        return self.variance(eta)
