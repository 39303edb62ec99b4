"""Simulated worlds for `bias_variance`, made of a mean function, a design, and a law for the response."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import Array, is_jax, is_traced
from jaxreg.inputs.convert import to_array
from jaxreg.inputs.streams import as_keys, key_words, words_of
from jaxreg.linalg import variates
from jaxreg.models.families.base import GLM
from jaxreg.models.numbers import NON_NEGATIVE_NUMBER, POSITIVE_NUMBER, Rule, check_number, checked

__all__ = ["World", "gaussian", "laplace", "normal", "student", "uniform"]

Design = Callable[[Array], Array]
Law = Callable[[Array, tuple[int, ...]], Array]

N_TEST_ROWS = 200


def uniform(n_rows: int, low: float = -1.0, high: float = 1.0, *, n_columns: int | None = None) -> Design:
    """Return a design of independent uniform values: (n_rows,), or (n_rows, n_columns)."""
    if not np.all(np.less(low, high)):
        raise ValueError(f"low must be below high, got {low} and {high}")
    shape = (n_rows,) if n_columns is None else (n_rows, n_columns)
    return lambda key: jax.random.uniform(key, shape, minval=low, maxval=high)


def normal(n_rows: int, n_columns: int | None = None, *, correlation: float = 0.0) -> Design:
    """Return a design of standard normal values. Columns `d` apart have the correlation `correlation**d`."""
    checked("correlation", correlation, Rule("strictly between -1 and 1", lambda rho: (rho > -1) & (rho < 1)))
    if n_columns is None:
        return lambda key: jax.random.normal(key, (n_rows,))
    places = np.arange(n_columns)
    mixing = np.linalg.cholesky(float(correlation) ** abs(places[:, None] - places)).T
    return lambda key: jnp.matmul(jax.random.normal(key, (n_rows, n_columns)), mixing, precision="highest")


def gaussian(key: Array, shape: tuple[int, ...]) -> Array:
    """Draw normal errors. Like those of every law, they have variance 1."""
    return jax.random.normal(key, shape)


def laplace(key: Array, shape: tuple[int, ...]) -> Array:
    """Draw errors with a sharp peak and exponential tails."""
    return jax.random.laplace(key, shape) / 2**0.5


def student(df: float) -> Law:
    """Return a law with heavy tails."""
    checked("df", df, Rule("finite and above 2, or there is no variance", lambda df: (df > 2) & (df < np.inf)))

    def law(key: Array, shape: tuple[int, ...]) -> Array:
        first, second = jax.random.split(key)
        return gaussian(first, shape) * jnp.sqrt((df / 2 - 1) / variates.gamma(second, jnp.full(shape, df / 2)))

    return law


@dataclasses.dataclass(frozen=True, eq=False)
class World:
    """A `sample` function that knows its own truth. Give it either `noise` or a `family`.

    Attributes:
        mean: A JAX function from X to the mean response (n,); to chances (n, classes) for a multinomial.
        design: A fixed X, or a function from a key to one, such as `worlds.uniform(40)`.
        noise: The variance of an error that is added to the mean: a number, or a function of X.
        law: The shape of that error, as a function `(key, shape)` that draws values of mean 0 and variance 1.
        family: The distribution of the response, such as `Poisson()`. Its link is not used.
        dispersion: For a family that has one, such as `Gamma()`.
    """

    mean: Callable[[Any], Array]
    design: Any
    _: dataclasses.KW_ONLY
    noise: Any = None
    law: Law = gaussian
    family: GLM | None = None
    dispersion: float = 1.0

    def __post_init__(self) -> None:
        if not callable(self.mean) or not callable(self.law):
            raise ValueError("World: mean must be a function of X, and law one of a key and a shape")
        if (self.noise is None) == (self.family is None) or (self.family and self.law is not gaussian):
            raise ValueError("World: give either noise, a variance, with its law; or a family such as jaxreg.Poisson()")
        if self.family is not None:
            if not isinstance(self.family, GLM) or (self.family.estimates and self.family.nuisance is None):
                raise ValueError(f"World: family must be a distribution with known numbers, got {self.family!r}")
            self.family.check_drawable(np.ones(1))
        elif not callable(self.noise):
            check_number(self, "noise", NON_NEGATIVE_NUMBER)
        check_number(self, "dispersion", POSITIVE_NUMBER)
        if not (self.family and self.family.dispersed) and self.dispersion != 1:
            raise ValueError("World: only the Gaussian, Gamma, InverseGaussian and Tweedie families have a dispersion")
        if isinstance(self.design, list | tuple | range):
            object.__setattr__(self, "design", np.asarray(self.design, float))

    def __call__(self, key: Array) -> tuple[Any, Array]:
        first, second = jax.random.split(key)
        X = self.design(first) if callable(self.design) else self.design
        return X, self.respond(second, X)

    def respond(self, key: Array, X: Any) -> Array:
        mean = jnp.asarray(self.truth(X), float)
        if self.family is None:
            return mean + jnp.sqrt(self.variance(X)) * self.law(key, mean.shape)
        drawn = self.family.draw(key, mean.T, jnp.full(len(mean), 1 / self.dispersion, mean.dtype))
        return jnp.where(_is_possible(self.family, mean), drawn, jnp.nan)

    def check(self, X: Any) -> None:
        """Raise if the responses at these rows cannot be drawn faithfully."""
        mean, variance = self.truth(X), self.variance(X)
        if is_traced((mean, variance)):
            return
        if self.family is not None and not (possible := _is_possible(self.family, np.asarray(mean))).all():
            raise ValueError(f"World: no {type(self.family).__name__} has the mean {mean[possible.argmin()]}")
        rounding = np.finfo(jnp.result_type(float)).eps * np.abs(mean)
        if 0 < np.mean(variance) < 100 * np.mean(rounding**2):
            raise ValueError("World: the noise is lost in the rounding of so large a mean; subtract it, or enable x64")

    def truth(self, X: Any) -> Array:
        return _for_each_row("mean", self.mean(X), X)

    def variance(self, X: Any) -> Array:
        """Return the variance of a response about its mean."""
        if self.family is not None:
            return self.dispersion * self.family.unit_variance(self.truth(X))
        return _for_each_row("noise", self.noise(X) if callable(self.noise) else self.noise, X)

    def test_rows(self) -> Any:
        """Return a fixed design's rows; otherwise a sample of rows or, for one column, evenly spaced quantiles."""
        if not callable(self.design):
            return self.design
        words = key_words(2**31 - 1)
        with jax.core.eval_context():
            n, *columns = jax.eval_shape(lambda: self.design(as_keys(words))).shape
            step = 50 if columns in ([], [1]) else 1
            drawn = jax.vmap(self.design)(as_keys(words_of(words, np.arange(-(-step * N_TEST_ROWS // n)))))
        rows = np.asarray(drawn, float).reshape(-1, *columns)[: step * N_TEST_ROWS]
        return np.sort(rows, 0)[step // 2 :: step] if step > 1 else rows


def _is_possible(family: GLM, mean: Array) -> Array:
    if mean.ndim > 1:
        return (mean >= 0).all(1) & (abs(mean.sum(1) - 1) < 1e-4)
    return family.in_support(mean)


def _for_each_row(name: str, given: Any, X: Any) -> Array:
    values, n = to_array(name, given), len(X)
    if values is None or values.shape[:1] not in ((), (n,)) or values.ndim > 2:
        raise ValueError(f"World: {name} must give one value for each of the {n} rows, got shape {np.shape(given)}")
    if not (is_jax(X) or is_traced(values)):  # JAX would compile each small step that follows.
        values = np.asarray(values)
    return values.reshape(-1).repeat(n if values.ndim == 0 else 1) if values.size <= n else values
