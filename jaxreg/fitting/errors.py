"""Why one concrete fit failed, and what to do about it."""

import numpy as np

from jaxreg.fitting.result import Fit
from jaxreg.inputs.data import Data
from jaxreg.inputs.values import check_values
from jaxreg.models.families.classical import Binomial
from jaxreg.models.families.custom import Custom
from jaxreg.solvers.problem import Status


class FitError(ValueError):
    """The data are valid, but the model has no trustworthy estimate on them. `status` says why."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return self.args[0]


def raise_if_failed(fit: Fit, data: Data) -> None:
    status = Status(int(fit.status))
    if status is Status.INVALID_INPUT:
        check_values(fit.family, data, fit.schema)
        raise ValueError(f"the data or their features overflow {fit.coef.dtype}; rescale them")
    if status is not Status.OK:
        raise FitError(f"{status.name}: {_explain(fit, status)}", status)


def _explain(fit: Fit, status: Status) -> str:
    if status is Status.SEPARATED:
        diverging = [
            f"{name} to {limit:+}"
            for name, limit in zip(fit.all_names, np.ravel(fit.limit), strict=True)
            if np.isinf(limit)
        ]
        limits = np.atleast_2d(fit.limit)
        if fit.schema.intercept and not np.isinf(limits[:, 1:]).any():
            if len(limits) > 1:
                return (
                    f"a class has no rows, so no finite fit is best ({', '.join(diverging)}). No penalty can mend that."
                )
            return f"y takes one value only, so no finite fit is best ({diverging[0]}). No penalty can mend that."
        logistic = isinstance(fit.family, Binomial) and fit.family.link == "logit"
        remedy = "jaxreg.Firth() or " * logistic + "jaxreg.L2(0.01)"
        listed = ", ".join(diverging[:8]) + (f" and {len(diverging) - 8} more" if len(diverging) > 8 else "")
        return (
            f"the data are separated, so no finite fit is best: it improves without end as coefficients run off "
            f"({listed}). Add a penalty such as {remedy}, or drop or merge those columns."
        )
    if status is Status.BOUNDARY:
        return (
            f"the best fit puts a mean on the boundary of its range, which the {fit.family.link} link does not "
            f"prevent. Use the default link, {next(iter(fit.family.links))}."
        )
    if status is Status.ILL_CONDITIONED and isinstance(fit.family, Custom):
        return "the loss is flat at the fit, or columns are nearly collinear. Add a penalty such as jaxreg.L2(0.01)."
    if status is Status.ILL_CONDITIONED:
        wider = "pass NumPy or float64 data, " if fit.coef.dtype == np.float32 else ""
        return (
            f"the problem is too ill-conditioned for {fit.coef.dtype}: columns are nearly collinear. To mend it, "
            f"{wider}centre columns before taking their powers, drop some, or add a penalty such as jaxreg.L2(0.01)."
        )
    solver = "InteriorPoint" if fit.family.box else "Newton"
    return (
        f"the solver had not converged after {int(fit.n_steps)} steps. Pass start=, add a penalty, or raise the "
        f"solver's tol or max_steps, as in Model(solver=jaxreg.{solver}(max_steps={10 * max(int(fit.n_steps), 100)}))."
    )
