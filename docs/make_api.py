"""Write `api.md` from the docstrings: `python docs/make_api.py`."""

import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxreg
from jaxreg import extend
from jaxreg.distributions import Test
from jaxreg.resampling.boot.tables import ObservedBiasVariance, Summary
from jaxreg.resampling.selection.results import Choice
from jaxreg.statistics.checks import Check
from jaxreg.statistics.diagnostics import Residuals

PAGE = Path(__file__).with_name("api.md")
MODEL_PARTS = "jaxreg.models"


def sections() -> dict[str, dict[str, Any]]:
    def public(module: Any) -> dict[str, Any]:
        return {name: own for name in module.__all__ if callable(own := getattr(module, name))}

    top = public(jaxreg)
    classes = {name: own for name, own in top.items() if inspect.isclass(own) and own is not jaxreg.World}
    parts = {name: own for name, own in classes.items() if own.__module__.startswith(MODEL_PARTS)}
    nested = {own.__name__: own for own in (Check, Choice, ObservedBiasVariance, Residuals, Summary, Test)}
    draws = ("uniform", "normal", "gamma", "poisson")
    return {
        "Verbs": {name: own for name, own in top.items() if inspect.isfunction(own)},
        "Models": dict(sorted(parts.items(), key=lambda item: (item[0] != "Model", item[1].__module__))),
        "Results": {name: own for name, own in classes.items() if name not in parts} | nested,
        **{
            f"jaxreg.{name}": public(getattr(jaxreg, name))
            for name in ("worlds", "losses", "metrics", "plot", "sklearn")
        },
        "jaxreg.extend": public(extend) | {f"variates.{name}": getattr(extend.variates, name) for name in draws},
    }


def signature(function: Any) -> str:
    """Without annotations, since nearly every argument takes any kind of array."""
    shown = [
        own.replace(annotation=own.empty)
        for own in inspect.signature(function).parameters.values()
        if own.name != "self"
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(shown)))


def markdown(docstring: str) -> str:
    """A section such as `Args:` becomes a list."""
    text = re.sub(r"\n {8}", " ", docstring)
    text = re.sub(r"^ {4}([\w, ]+): ", lambda match: f"- `{match[1].replace(', ', '`, `')}`: ", text, flags=re.M)
    return re.sub(r"^(Args|Attributes|Returns|Raises):\n *", r"*\1*\n\n", text, flags=re.M)


def members(kind: type) -> Iterator[str]:
    for name, own in vars(kind).items():
        is_value = isinstance(own, property | functools.cached_property)
        if (
            not name.startswith("_")
            and (is_value or inspect.isfunction(own))
            and (doc := inspect.getdoc(getattr(kind, name)))
        ):
            body = markdown(doc).replace("\n", "\n  ").replace("\n  \n", "\n\n")
            yield f"- **`{name}{'' if is_value else signature(own)}`** {body}"


def entry(section: str, name: str, own: Any) -> str:
    made_by_users = section != "Results" and not inspect.isabstract(own)
    blocks = [f"### {name}", f"`{name}{signature(own)}`" * made_by_users, markdown(inspect.getdoc(own) or "")]
    return "\n\n".join(filter(None, [*blocks, "" if made_by_users else "\n".join(members(own))]))


def page() -> str:
    found = sections()
    links = " · ".join(f"[{title}](#{title.lower().replace('.', '')})" for title in found)
    blocks = ["# API reference", f"Made from the docstrings by `python docs/make_api.py`.\n\n{links}"]
    for title, entries in found.items():
        blocks += [f"## {title}", *(entry(title, *item) for item in entries.items())]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
