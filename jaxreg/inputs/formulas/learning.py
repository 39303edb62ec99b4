"""From a factor's syntax tree to an `Expression`, which remembers what it learned from the fit's rows."""

import ast
import copy
import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.inputs.formulas import expressions
from jaxreg.inputs.formulas.expressions import Category, Code, Column, Expression, Lag, describe, run
from jaxreg.inputs.formulas.integers import OPERATORS
from jaxreg.inputs.formulas.syntax import SCOPES, column_of, columns_in, label_of
from jaxreg.inputs.formulas.transforms import FUNCTIONS, Categories
from jaxreg.inputs.formulas.values import TIMES, Values
from jaxreg.inputs.formulas.variables import Table

# Code that calls one of these deals with missing values itself.
_GAP_AWARE = {"fillna", "isna", "isnull", "notna", "notnull", "isnan", "isfinite", "nan_to_num", "combine_first"}
_GAP_AWARE |= {"ffill", "bfill", "interpolate"}
_MARKERS = [FUNCTIONS[name] for name in ("C", "I", "hashed")]
_SUMMARIES = list | tuple | dict | set | np.ndarray | pd.Series | pd.Index | pd.api.extensions.ExtensionArray


@dataclasses.dataclass(frozen=True)
class Learner:
    table: Table
    context: Mapping[str, Any]
    predicts: bool = True  # A response does not, so it may depend on other rows, as `y.rank()` does.

    def learn(self, node: ast.expr, rows: np.ndarray) -> tuple[Expression, Values]:
        """Return the expression that learns from these rows, and its values in them."""
        if (name := column_of(node)) is not None:
            return Column(name), Column(name).evaluate(self.table, rows)
        if (lag := self.as_lag(node)) is not None:
            earlier, inside = expressions.lagged_rows(self.table, rows, lag[1])
            source, values = self.learn(lag[0], earlier)
            return Lag(source, lag[1]), values.spread(inside)
        if isinstance(node, ast.Call) and (metadata := self._category_options(node)) is not None:
            source, values = self.learn(node.args[0], rows)
            return Category(source, metadata), dataclasses.replace(values, metadata=metadata)
        return self._learn_code(node, rows)

    def _learn_code(self, node: ast.expr, rows: np.ndarray) -> tuple[Code, Values]:
        split = _Splitter(self, rows)
        tree, stateful = split.top(copy.deepcopy(node)), self.is_stateful(node)
        gappy = frozenset(name for part in ast.walk(tree) if _called(part) in _GAP_AWARE for name in split.names(part))
        constants = {name: self.context[name] for name in sorted(_names(tree) & self.context.keys())}
        if not self._is_elementwise(tree, split):
            usable = expressions.complete(split.values, gappy, len(rows))
            given = {name: values.take(usable).for_code(gaps=name in gappy) for name, values in split.values.items()}
            tree = _Summariser(self, split, given, int(usable.sum()), constants).generic_visit(tree)
        inputs = {name: source for name, source in split.inputs.items() if name in _names(tree)}
        if not inputs:
            raise ValueError(f"the term {label_of(node)} reads no column of X; make it one first")
        probed = self.predicts and not self._is_elementwise(tree, split)
        if stateful and isinstance(tree, ast.Call):
            first = next(iter(inputs))
            _check_learnable(label_of(node), inputs[first], split.values[first], rows, self.function_of(node))
            tree.keywords.append(ast.keyword("_state", ast.Name("__state")))
        text = ast.unparse(_Exact(self, split).visit(tree))
        code = Code(label_of(node), text, inputs, gappy, constants, {} if stateful else None, probed)
        return code, code.apply({name: split.values[name] for name in inputs}, rows, learn=True)

    def function_of(self, node: ast.AST) -> Any:
        """Return the function that a node calls, if it comes from the context or is built in."""
        return self._lookup(node.func) if isinstance(node, ast.Call) else None

    def is_stateful(self, node: ast.AST) -> bool:
        return getattr(self.function_of(node), "__is_stateful_transform__", False)

    def calls_stateful(self, node: ast.AST) -> bool:
        return any(map(self.is_stateful, ast.walk(node)))

    def as_lag(self, node: ast.expr) -> tuple[ast.expr, int] | None:
        """Return what is lagged and by how many rows, if this is `lag(x, k)` or `x.shift(k)`."""
        if not isinstance(node, ast.Call):
            return None
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        if isinstance(node.func, ast.Attribute) and node.func.attr == "shift" and _is_series(node.func.value):
            arguments.insert(0, node.func.value)
        elif self.function_of(node) is not FUNCTIONS["lag"]:
            return None
        if len(arguments) not in (1, 2) or {own.arg for own in node.keywords} - {"k", "offset", "periods"}:
            return None
        if len(arguments) == 1:
            return arguments[0], 1
        periods = None if columns_in(arguments[1]) else run(ast.unparse(arguments[1]), self.context)
        if not isinstance(periods, int | np.integer):
            raise ValueError(f"the term {label_of(node)} must lag by a whole number of rows")
        return arguments[0], int(periods)

    def _category_options(self, node: ast.Call) -> Categories | None:
        """Return what a call of `C` says, if only its first argument reads X."""
        options = ast.Call(node.func, [ast.Constant(None), *node.args[1:]], node.keywords)
        if self.function_of(node) is not FUNCTIONS["C"] or not node.args or columns_in(options):
            return None
        try:
            return run(ast.unparse(options), self.context).__formulaic_metadata__
        except Exception as error:
            raise ValueError(f"the term {label_of(node)} cannot be evaluated: {error}") from error

    def _lookup(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._lookup(node.value), node.attr, None)
        if isinstance(node, ast.Name) and column_of(node) is None:
            return self.context.get(node.id, FUNCTIONS.get(node.id))
        return None

    def _is_elementwise(self, node: ast.AST, split: "_Splitter") -> bool:
        """Tell whether the code is made only of operators, NumPy's ufuncs and built-in transforms."""
        if isinstance(node, ast.Name):
            return node.id in split.inputs or np.isscalar(self.context.get(node.id))
        if isinstance(node, ast.Call):
            function = self.function_of(node)
            if isinstance(function, np.ufunc) and function.signature is None:
                return not node.keywords and all(self._is_elementwise(own, split) for own in node.args)
            built_in = function in _MARKERS or (self.is_stateful(node) and function in FUNCTIONS.values())
            options = [*node.args[1:], *node.keywords]
            plain = built_in and bool(node.args) and not any(map(split.names, options))
            return plain and self._is_elementwise(node.args[0], split)
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
            return all(self._is_elementwise(own, split) for own in ast.iter_child_nodes(node))
        excluded = isinstance(node, ast.MatMult | ast.In | ast.NotIn | ast.Not)
        return isinstance(node, ast.Constant | ast.operator | ast.unaryop | ast.cmpop) and not excluded


class _Splitter(ast.NodeTransformer):
    """It replaces the columns, the lags and the stateful transforms in a tree by inputs, which it learns."""

    def __init__(self, learner: Learner, rows: np.ndarray) -> None:
        self.learner, self.rows = learner, rows
        self.inputs: dict[str, Expression] = {}
        self.values: dict[str, Values] = {}
        self._names: dict[tuple[str | None, str], str] = {}
        self._local = False

    def top(self, node: ast.expr) -> Any:
        """A stateful transform's data are an input too, so that it never learns from their gaps."""
        if not (isinstance(node, ast.Call) and node.args and self.learner.is_stateful(node)):
            return self.visit(node)
        node.args[0] = self._input(node.args[0])
        return self.generic_visit(node)

    def names(self, node: ast.AST) -> set[str]:
        """Return the inputs that a part of the tree reads."""
        return _names(node) & self.inputs.keys()

    def visit(self, node: Any) -> Any:
        if isinstance(node, SCOPES):  # What is inside may use the scope's own variables.
            outer, self._local = self._local, True
            node, self._local = self.generic_visit(node), outer
            return node
        if column_of(node) is not None:
            return self._input(node)
        if self._local or not isinstance(node, ast.Call):
            return self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "diff" and _is_series(node.func.value):
            shifted = ast.Call(ast.Attribute(node.func.value, "shift"), node.args, node.keywords)
            return self.visit(ast.BinOp(copy.deepcopy(node.func.value), ast.Sub(), shifted))
        hoisted = (node.args and self.learner.is_stateful(node)) or self.learner.as_lag(node)
        return self._input(node) if hoisted else self.generic_visit(node)

    def _input(self, node: ast.expr) -> ast.Name:
        name = self._names.setdefault((column_of(node), ast.unparse(node)), f"__input{len(self._names)}")
        if name not in self.inputs:
            self.inputs[name], self.values[name] = self.learner.learn(node, self.rows)
        return ast.Name(name, ast.Load())


@dataclasses.dataclass
class _Summariser(ast.NodeTransformer):
    """It replaces each summary of the rows, such as `x.mean()`, by a constant that holds its value in the fit."""

    learner: Learner
    split: _Splitter
    given: Mapping[str, Any]
    n_rows: int
    constants: dict[str, Any]

    def visit(self, node: Any) -> Any:
        if isinstance(node, SCOPES) or not self.split.names(node):
            return node
        if isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
            source = ast.unparse(_Exact(self.learner, self.split).visit(copy.deepcopy(node)))
            try:
                value = run(source, {**self.constants, **self.given})
            except Exception:  # The whole term fails too, and is then named.
                return node
            if self._is_summary(value):
                self.constants[name := f"{expressions.SUMMARY}{len(self.constants)}"] = value
                return ast.Name(name, ast.Load())
        return self.generic_visit(node)

    def _is_summary(self, value: Any) -> bool:
        if np.isscalar(value) or isinstance(value, datetime.date | datetime.timedelta):
            return True
        return isinstance(value, _SUMMARIES) and (getattr(value, "ndim", 1) == 0 or len(value) != self.n_rows)


@dataclasses.dataclass
class _Exact(ast.NodeTransformer):
    """It sends the arithmetic and the calls that read an input through `integers.exactly`."""

    learner: Learner
    split: _Splitter

    def visit(self, node: Any) -> Any:
        if not self.split.names(node):
            return node
        plain = self.learner.is_stateful(node) or any(self.learner.function_of(node) is own for own in _MARKERS)
        node = self.generic_visit(node)
        if isinstance(node, ast.BinOp | ast.UnaryOp) and (name := type(node.op).__name__) in OPERATORS:
            operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
            return _exact_call([ast.Subscript(ast.Name("__operators"), ast.Constant(name)), *operands], [])
        if not isinstance(node, ast.Call) or plain:
            return node
        if isinstance(node.func, ast.Attribute) and self.split.names(node.func):
            function = ast.Call(ast.Name("__method"), [ast.Constant(node.func.attr)], [])
            return _exact_call([function, node.func.value, *node.args], node.keywords)
        return _exact_call([node.func, *node.args], node.keywords)


def _exact_call(arguments: list[ast.expr], keywords: list[ast.keyword]) -> ast.Call:
    return ast.Call(ast.Name("__exactly"), arguments, keywords)


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _called(node: ast.AST) -> str | None:
    """Return the name of the function or the method that a node calls."""
    function = getattr(node, "func", None)
    return getattr(function, "attr", None) or getattr(function, "id", None)


def _is_series(node: ast.expr) -> bool:
    """Tell whether a method's object has a value for each row, as a module and a `groupby` have not."""
    return bool(columns_in(node)) and not any(_called(part) == "groupby" for part in ast.walk(node))


def _check_learnable(label: str, source: Expression, values: Values, rows: np.ndarray, function: Any) -> None:
    """One infinite value would spoil a learned mean for every row, and so hide where it is."""
    if values.kind in TIMES and function in FUNCTIONS.values():
        raise ValueError(times_refusal(source, values))
    if values.kind == "real" and (infinite := np.isinf(values.data) & values.present).any():
        raise ValueError(f"{describe(source)} must be finite for {label}, but row {rows[infinite.argmax()]} is not")


def times_refusal(source: Expression, values: Values) -> str:
    examples = {"date": "I((t - t.min()).dt.days) or C(t.dt.month)", "duration": "t.dt.total_seconds()"}
    return (
        f"{describe(source)} holds {values.kind}s; convert them to numbers or categories, "
        f"as {examples[values.kind]} does for a column t"
    )
