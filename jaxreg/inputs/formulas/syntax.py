"""From a formula's text to its terms, with the Python code of each factor as a tree whose columns are marked."""

import ast
import builtins
import functools
import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Token

from jaxreg.inputs.formulas.transforms import FUNCTIONS
from jaxreg.models.quoting import Sides, split_sides

BAR = "a formula takes no |; write a category as a term, as in 'y ~ x + C(g)', and a logical or as I(a | b)"
_FROM_R = {
    "offset": "pass it as offset= or exposure=",
    "factor": "write a category as C(x)",
    "cbind": "write successes and failures as 's + f ~ x'",
    "ifelse": "write np.where",
    "ns": "write a natural spline as cr(x, df=5, constraints='center')",
}
SCOPES = ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


class Parsed(NamedTuple):
    """The right side of a formula."""

    formula: str  # In which factor `i` is called `f{i}`.
    dot: tuple[str, ...]  # The factors that a dot stands for.
    factors: dict[int, ast.expr]  # Those that some term uses.


class Product(NamedTuple):
    """Some columns of a term: the product of these factors, each with whether it loses a level."""

    scale: float
    factors: tuple[tuple[int, bool], ...]


def column_node(name: str, shown: str | None = None) -> ast.Name:
    """Make a node for a column. Its `id` is only for display, and is never compiled."""
    node = ast.Name(shown or (name if name.isidentifier() else f"`{name}`"), ast.Load())
    vars(node)["column"] = name
    return node


def column_of(node: ast.AST) -> str | None:
    return vars(node).get("column")


def columns_in(node: ast.AST) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for part in ast.walk(node) if (name := column_of(part)) is not None))


def label_of(node: ast.expr) -> str:
    """Return what formulaic would call this factor."""
    text, name = ast.unparse(node), column_of(node)
    return name if name is not None and text == f"`{name}`" else text


def parse_responses(sides: Sides, columns: Collection[str], context: Mapping[str, Any]) -> list[ast.expr]:
    """Return the left side is Python code, except that `+` separates responses."""
    if not sides.response:
        return []
    node = _resolve(sides.response, sides.quoted, columns, context)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        raise ValueError(BAR)
    parts = [node]
    while isinstance(first := parts[0], ast.BinOp) and isinstance(first.op, ast.Add):
        parts[:1] = first.left, first.right
    parts = parts if all(map(columns_in, parts)) else [node]
    return [part.elts[0] if isinstance(part, ast.Set) and len(part.elts) == 1 else part for part in parts]


def parse_terms(
    sides: Sides, columns: Collection[str], others: Iterable[str], context: Mapping[str, Any], *, intercept: bool
) -> Parsed:
    """Parse the right side, in which a dot stands for the `others` among the columns."""
    nodes: dict[tuple[str | None, str | None], tuple[int, ast.expr]] = {}

    def stand_in(node: ast.expr) -> str:
        name = column_of(node)
        return f"f{nodes.setdefault((name, ast.unparse(node) if name is None else None), (len(nodes), node))[0]}"

    words = []
    for token in _tokens(sides.terms):
        if token.kind is Token.Kind.OPERATOR and "|" in token.token:
            raise ValueError(BAR)
        if token.kind in (Token.Kind.NAME, Token.Kind.PYTHON):
            words.append(stand_in(_resolve(token.token, sides.quoted, columns, context)))
        else:
            words.append("%in%" if token.token == "in" else token.token)
    dot = tuple(stand_in(column_node(name)) for name in others) if "." in words else ()
    text = " ".join(words) + " - 1" * (not intercept)
    try:
        used = {factor.expr for term in _formula(text, dot) for factor in term.factors}
    except (formulaic.errors.FormulaicError, SyntaxError, TypeError, ValueError, StopIteration) as error:
        raise _malformed(sides.terms, sides.quoted, "its operators do not fit together") from error
    return Parsed(text, dot, {place: node for place, node in nodes.values() if f"f{place}" in used})


@functools.lru_cache(64)
def full_rank_terms(formula: str, dot: tuple[str, ...], spanning: frozenset[int]) -> tuple[tuple[Product, ...], ...]:
    """Find which factors lose a level in each term, given those that span the intercept."""
    terms = _formula(formula, dot)
    if (hierarchical := _with_all_margins(terms, spanning)) is not None:
        return hierarchical
    # formulaic decides the other cases, and needs only one row to do so.
    names = {factor.expr for term in terms for factor in term.factors if factor.expr.startswith("f")}
    rows = {
        name: FactorValues(np.ones(1), kind="numerical", spans_intercept=int(name[1:]) in spanning) for name in names
    }
    spec = terms.get_model_matrix(pd.DataFrame(index=[0]), context=rows, output="numpy", na_action="ignore").model_spec
    return tuple(
        tuple(
            Product(float(part.scale), tuple((int(own.factor.expr[1:]), own.reduced) for own in part.factors))
            for part in term.scoped_terms
        )
        for term in spec.structure
    )


def _with_all_margins(terms: Iterable[Any], spanning: frozenset[int]) -> tuple[tuple[Product, ...], ...] | None:
    """Take a level from every category, if each term comes after its margins and none is scaled by a number."""
    seen: dict[frozenset[int], tuple[Product, ...]] = {}
    for term in terms:
        names = [factor.expr for factor in term.factors if factor.expr != "1"]
        if not all(name.startswith("f") for name in names):
            return None
        places = [int(name[1:]) for name in names]
        own = frozenset(places)
        if own in seen or any(own - {place} not in seen for place in own & spanning):
            return None
        seen[own] = (Product(1.0, tuple((place, place in spanning) for place in places)),)
    return tuple(seen.values())


def factor_labels(text: str) -> list[str]:
    """Return the labels of the factors in one term such as `g:bs(x,df=5)`; none if the text is not a term."""
    try:
        sides = split_sides(text)
        tokens = [token.token for token in _tokens(sides.terms)]
        if sides.response or set(tokens[1::2]) - {":"} or len(tokens) % 2 == 0:
            return []
        return [label_of(_tree(token, sides.quoted)) for token in tokens[::2]]
    except ValueError:
        return []


@functools.lru_cache(64)
def _formula(text: str, dot: tuple[str, ...]) -> formulaic.SimpleFormula:
    terms = formulaic.Formula(text, _context={"__formulaic_variables_available__": dot})
    if not isinstance(terms, formulaic.SimpleFormula):
        raise ValueError("a formula has one right side")
    return terms


def _tokens(text: str) -> list[Token]:
    """Split the text as formulaic does, but keep a method with the call before it, as in `log(x).clip(0, 1)`."""
    tokens: list[Token] = []
    try:
        for token in tokenize(text):
            if tokens and tokens[-1].kind is Token.Kind.PYTHON and token.token.startswith("."):
                tokens[-1].token += token.token
            else:
                tokens.append(token)
    except formulaic.errors.FormulaicError as error:
        raise ValueError("the formula cannot be evaluated: a bracket or a % in it is not closed") from error
    return tokens


def _malformed(code: str, quoted: Mapping[str, str], reason: str) -> ValueError:
    for name in reversed(list(quoted)):
        code = code.replace(name, quoted[name])
    return ValueError(f"the formula cannot be evaluated: in {code!r}, {reason}")


def _tree(code: str, quoted: Mapping[str, str]) -> ast.expr:
    """Parse Python code, and put its strings and its names in backticks back."""

    class Unquote(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            if (text := quoted.get(node.id)) is None:
                node.id = ast.get_source_segment(code, node) or node.id  # Python would merge names such as µ and μ.
                return node
            return column_node(text[1:-1]) if text[0] == "`" else ast.parse(text, mode="eval").body

    try:
        return Unquote().visit(ast.parse(code := code.strip(), mode="eval").body)
    except SyntaxError as error:
        raise _malformed(code, quoted, f"{error.msg}; a column's name can be put in backticks") from None


def _resolve(code: str, quoted: Mapping[str, str], columns: Collection[str], context: Mapping[str, Any]) -> ast.expr:
    if code in columns and code not in quoted and all(own.isalnum() or own in "._" for own in code):
        return column_node(code)  # It need not be valid Python, as `class` and `2nd` are not.
    return _Resolver(columns, {**vars(builtins), **FUNCTIONS, **context}).visit(_tree(code, quoted))


def _remedy(function: str) -> str:
    """Say what to do about a function that is unknown here, but may be R's or NumPy's."""
    own = f"pass it as Formula(context={{{function!r}: ...}})"
    return _FROM_R.get(function, f"write np.{function}, or {own}" if hasattr(np, function) else own)


def _bound_in(scope: ast.AST) -> set[str]:
    """Return the variables of a lambda or a comprehension."""
    stored = {own.id for own in ast.walk(scope) if isinstance(own, ast.Name) and isinstance(own.ctx, ast.Store)}
    return stored | {own.arg for own in ast.walk(scope) if isinstance(own, ast.arg)}


class _Resolver(ast.NodeTransformer):
    """It marks the names that are columns. One that is called is a function, so `log(log)` reads a column "log"."""

    def __init__(self, columns: Collection[str], known: Mapping[str, Any]) -> None:
        self.columns, self.known = columns, known
        self.local: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        outer = self.local
        self.local = outer | _bound_in(node) if isinstance(node, SCOPES) else outer
        node, self.local = super().visit(node), outer
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = column_of(node)
        if name is None and (node.id in self.local or (node.id in self.known and node.id not in self.columns)):
            return node
        if (name := node.id if name is None else name) not in self.columns:
            raise ValueError(
                f"the formula cannot be evaluated: X has no column {name!r}; pass a constant as Formula(context=)"
            )
        return column_node(name, node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self._is_member(node):
            return node
        if (dotted := ast.unparse(node)) in self.columns and all(map(str.isidentifier, dotted.split("."))):
            return column_node(dotted, dotted)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = node.func
        if self._known(function) is FUNCTIONS["Q"] and node.args and isinstance(node.args[0], ast.Constant):
            return self.visit_Name(column_node(str(node.args[0].value), ast.unparse(node)))
        if isinstance(function, ast.Attribute):
            if not self._is_member(function):
                function.value = self.visit(function.value)
        elif not isinstance(function, ast.Name):
            node.func = self.visit(function)
        elif self._known(function) is None and function.id not in self.local:
            raise ValueError(
                f"the formula cannot be evaluated: it knows no function {function.id}; {_remedy(function.id)}"
            )
        # A class, such as the contrasts in `C(g, Sum)` or the type in `x.astype(float)`, is no column either.
        takes_class = isinstance(function, ast.Attribute) and function.attr == "astype"
        first = 0 if takes_class else 1 if self._known(function) is FUNCTIONS["C"] else len(node.args)
        node.args = [
            own if place >= first and inspect.isclass(self._known(own)) else self.visit(own)
            for place, own in enumerate(node.args)
        ]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def _is_member(self, node: ast.Attribute) -> bool:
        """Tell whether it belongs to a module or a class, as `np.sqrt` does even if X has a column "np"."""
        owner = self._known(node.value)
        return (inspect.ismodule(owner) or inspect.isclass(owner)) and hasattr(owner, node.attr)

    def _known(self, node: ast.expr) -> Any:
        return self.known.get(node.id) if isinstance(node, ast.Name) and column_of(node) is None else None
