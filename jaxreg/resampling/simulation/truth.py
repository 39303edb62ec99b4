"""The test rows of a study, and what is true at them."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import Array, fresh
from jaxreg.inputs.convert import is_frame
from jaxreg.inputs.data import Data, effective_rows, read_rows
from jaxreg.inputs.mode import Mode
from jaxreg.inputs.schema import Schema
from jaxreg.models.families.base import GLM, Family
from jaxreg.models.model import Model
from jaxreg.resampling.rows import NewRows
from jaxreg.resampling.simulation.decompose import Judge, simulate_noise
from jaxreg.resampling.simulation.sampler import Sampler
from jaxreg.worlds import World


class Truth(NamedTuple):
    """The fields are named as `bias_variance`'s arguments are. Once read, all but X are (1, m, ...) or None."""

    X_test: Any
    mean_test: Any
    noise: Any
    offset_test: Any
    exposure_test: Any
    noise_se: Any = 0.0

    def from_world(self, world: World, schema: Schema, sampler: Sampler, family: GLM | None, size: int) -> "Truth":
        """Take from the world whatever was not given."""
        X_test = world.test_rows() if self.X_test is None else self.X_test
        X = X_test
        if not (is_frame(X) and schema.columns):  # in the shape that its functions expect
            X = fresh(schema.read(X)).reshape(-1, *sampler.blank_X.shape[1:])
        world.check(X)
        truth = self._replace(X_test=X_test, mean_test=world.truth(X) if self.mean_test is None else self.mean_test)
        if self.noise is not None:
            return truth
        if family is None:
            return truth._replace(noise=world.variance(X))
        noise, noise_se = simulate_noise(world, X, family, sampler, size)
        return truth._replace(noise=noise, noise_se=noise_se)

    def read(self, model: Any, schema: Schema, family: GLM | None) -> "Truth":
        if self.X_test is None or self.mean_test is None:
            raise ValueError("bias_variance needs X_test and mean_test, unless sample is a jaxreg.World")
        if schema.has_offset and self.offset_test is None and self.exposure_test is None:
            raise ValueError("the training sets have an offset or exposure, so pass offset_test or exposure_test too")
        X = schema.read(self.X_test)
        if X.ndim != 2 or len(X) == 0:
            raise ValueError(f"X_test must have shape (m, p), but has shape {X.shape}")
        shape = np.shape(self.mean_test)
        n_classes = model.family.n_predictors if isinstance(model, Model) else shape[1] if len(shape) == 2 else 1

        def per_row(name: str, values: Any) -> Array | None:
            by_class = n_classes > 1 and not (family and name.startswith("noise"))  # a deviance sums over the classes
            return read_rows(name, values, len(X), batch=False, width=n_classes if by_class else None)

        given = self._replace(noise=0.0) if self.noise is None else self
        return Truth(X, *map(per_row, self._fields[1:], given[1:]))

    def check(self, family: GLM | None) -> None:
        for name, values in self._replace(X_test=self.X_test[None])._asdict().items():
            if values is not None and not (finite := np.isfinite(values[0])).all():
                raise ValueError(f"{name} must be finite, but row {np.argwhere(~finite)[0, 0]} is not")
        if (self.noise < 0).any():
            raise ValueError("noise is a variance, and cannot be negative")
        if family is not None and family.n_predictors == 1 and not family.in_support(self.mean_test).all():
            raise ValueError(f"mean_test must be {family.support.rstrip(',')} for the deviance of {family.label}")

    def judge(self, fitted: Family, family: GLM | None, mode: Mode) -> Judge:
        """Make a judge of the `fitted` family's predictions, by the deviance of `family` or else by squared error."""
        y = np.ones((1, len(self.X_test)))  # so that a row of exposure 0 keeps its weight
        ones, offset = effective_rows(fitted, Data(self.X_test, y, None, self.offset_test, self.exposure_test), mode)
        mean, noise, se, ones, offset = (
            mode.cast(part)[0] for part in (self.mean_test, self.noise, self.noise_se, ones, offset)
        )
        shifted = self.offset_test is not None or self.exposure_test is not None
        return Judge(NewRows(mode.cast(self.X_test), mean, ones, offset if shifted else None), noise, se, family, mode)
