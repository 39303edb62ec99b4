"""The quoted parts of a formula, which must never be taken for its syntax."""

from typing import NamedTuple


class Sides(NamedTuple):
    """A formula's two sides, with an identifier standing in for each string and each name in backticks."""

    response: str
    terms: str
    quoted: dict[str, str]  # From each such identifier to its text, quotes included.


def split_sides(text: str) -> Sides:
    """Split a formula at the `~` that lies outside all quotes and brackets. The response may be empty."""
    prefix = "_quoted"
    while prefix in text:
        prefix += "_"
    sides: list[str] = [""]
    quoted: dict[str, str] = {}
    depth = place = 0
    while place < len(text):
        character, end = text[place], place + 1
        if character in "`'\"":
            end = _end_of_quote(text, place)
            before = sides[-1] if character == "`" else sides[-1].rstrip("bfrBFR")  # A string may have a prefix.
            quoted[name := f"{prefix}{len(quoted)}"] = sides[-1][len(before) :] + text[place:end]
            sides[-1] = f"{before} {name}"
        elif character == "~" and not depth:
            sides.append("")
        else:
            depth += (character in "([{") - (character in ")]}")
            sides[-1] += " " if character.isspace() else character
        place = end
    if len(sides) > 2 or not sides[-1].strip():
        raise ValueError(f"Formula: text must be like 'y ~ age + C(region)', got {text!r}")
    return Sides(sides[0].strip() if len(sides) == 2 else "", sides[-1].strip(), quoted)


def _end_of_quote(text: str, start: int) -> int:
    place = start + 1
    while place < len(text) and text[place] != text[start]:
        place += 2 if text[place] == "\\" and text[start] != "`" else 1
    if place >= len(text):
        raise ValueError(f"Formula: a {text[start]} is not closed in {text!r}")
    return place + 1
