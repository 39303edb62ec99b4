"""Both sides of a formula, learned from the same rows."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxreg.inputs.formulas.learning import Learner
from jaxreg.inputs.formulas.responses import Response
from jaxreg.inputs.formulas.syntax import column_of, columns_in, parse_responses, parse_terms
from jaxreg.inputs.formulas.terms import Terms
from jaxreg.inputs.formulas.variables import Table
from jaxreg.inputs.frames import column
from jaxreg.models.quoting import Sides


def read_formula(
    sides: Sides,
    context: Mapping[str, Any] | None,
    table: Table,
    counted: np.ndarray,
    taken: Collection[str],
    *,
    intercept: bool,
    drop: bool,
    binomial: bool = False,
    batch: bool = False,
) -> tuple[np.ndarray, Terms, tuple[Response | str, Any] | None]:
    """Return the design, its terms, and any response with its values. A plain column is given by its name.

    A dot leaves out the response and the columns that are `taken` by other arguments.
    """
    context = context or {}
    learner, rows = Learner(table, context), np.flatnonzero(counted)
    nodes = parse_responses(sides, table.places, context)
    taken = {*taken, *(name for node in nodes for name in columns_in(node))}
    others = (name for name in table.places if name not in taken)
    parsed = parse_terms(sides, table.places, others, context, intercept=intercept)
    if not nodes:
        terms, design, _ = Terms.learn(parsed, learner, rows, drop=drop)
        return design, terms, None

    learn_response = functools.partial(
        Response.learn, nodes, Learner(table, context, predicts=False), binomial=binomial, batch=batch, drop=drop
    )
    response, rows = learn_response(rows)
    terms, design, rows = Terms.learn(parsed, learner, rows, drop=drop)
    if len(nodes) == 1 and (name := column_of(nodes[0])) is not None and table.is_named:
        return design, terms, (name, column(table.frame, name))
    if any(part.has_learned for part in response.parts):
        response, _ = learn_response(rows)
    return design, terms, (response, response.read(table.frame, rows))
