"""Abbreviated code as statements, with IF blocks nested."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any

from jaxbql.nonmem.stream import Line, Record, Stream, expanded

_LONGEST = 20_000  # characters in a statement
_DEEPEST = 30  # IF blocks inside one another
_CALLING = re.compile(r"\s*\(([A-Z ,-]*)\)\s*$")  # as in $ERROR (ONLY OBSERVATIONS)
_TERM = r"""["']?([\w.+-]+(?:\s*\([^()]*\))?)["']?"""
_REPLACE = re.compile(rf"\b(REP\w*)\s+{_TERM}\s*=\s*{_TERM}")


@dataclass
class Statement:
    """An assignment, a command, a loop, or an IF with its branches."""

    kind: str
    line: int
    parts: list[Any]  # Lark's trees; a command has its text
    comment: str = ""
    heading: tuple[str, ...] = ()
    branches: list[tuple[Any, list["Statement"]]] = field(default_factory=list)  # ELSE has no condition


@cache
def _parser() -> Any:
    import lark

    grammar = resources.files(__package__).joinpath("abbreviated.lark").read_text("utf-8")
    return lark.Lark(grammar, parser="lalr", start="statement")


def parse(stream: Stream, line: Line) -> Statement:
    import lark

    if len(line.text) > _LONGEST:
        raise stream.error(line.number, f"the statement has over {_LONGEST:,} characters. Split it into several.")
    try:
        tree = _parser().parse(line.text)
    except lark.UnexpectedInput as error:
        near = line.text[error.pos_in_stream or 0 :].strip()
        raise stream.error(line.number, f"the statement cannot be read at {near!r:.40}. Correct it.") from None
    return Statement(str(tree.data), line.number, tree.children, line.comment)


def calling_protocol(record: Record) -> str:
    """What stands in parentheses after the record's name."""
    match = _CALLING.match(record.lines[0].text.upper())
    return match[1] if match else ""


def statements(stream: Stream, name: str) -> list[Statement]:
    """The code in all records with this name."""
    whole: list[Statement] = []
    opened: list[Statement] = []
    for statement in _each(stream, name):
        kind, inside = statement.kind, opened[-1].branches[-1][1] if opened else whole
        if kind in ("else_if", "otherwise", "end_if", "end_loop"):
            if not opened or (opened[-1].kind == "loop") != (kind == "end_loop"):
                raise stream.error(statement.line, "no IF or DO is open that this could belong to. Add one.")
            if kind in ("end_if", "end_loop"):
                opened.pop()
            elif opened[-1].branches[-1][0] is None:
                raise stream.error(statement.line, "this follows the ELSE of its IF. Put it before that.")
            else:
                opened[-1].branches.append((next(iter(statement.parts), None), []))
            continue
        inside.append(statement)
        if kind == "single_if":
            condition, then = statement.parts
            statement.branches = [(condition, [Statement(str(then.data), statement.line, then.children)])]
        elif kind in ("block_if", "loop"):
            statement.branches = [(statement.parts[0], [])]
            opened.append(statement)
            if len(opened) > _DEEPEST:
                raise stream.error(statement.line, f"more than {_DEEPEST} blocks are open here. Close some.")
    if opened:
        raise stream.error(opened[-1].line, "this block is never closed. Add ENDIF or ENDDO.")
    return whole


def _each(stream: Stream, name: str) -> Iterator[Statement]:
    replace, heading, begun = _replacer(replacements(stream)), [], None
    for record in stream.all(name):
        for number, text, comment in record.lines[bool(calling_protocol(record)) :]:
            text = text.strip().upper()
            if text.startswith('"'):
                remedy = "Write it as abbreviated code, or remove it if it only sets the solver's IMAX."
                raise stream.error(number, f"verbatim Fortran cannot be converted. {remedy}")
            line = (
                Line(begun.number, begun.text + text, begun.comment or comment)
                if begun
                else Line(number, text, comment)
            )
            begun = line._replace(text=line.text[:-1]) if line.text.endswith("&") else None
            if not line.text:
                heading.append(comment)
            elif not begun:
                statement = parse(stream, line._replace(text=replace(line.text)))
                statement.heading, heading = tuple(heading), []
                yield statement
    if begun:
        raise stream.error(begun.number, "the statement ends in &, but no line continues it. Complete it.")


def replacements(stream: Stream) -> dict[str, str]:
    """From $ABBREVIATED REPLACE: the new text by the old."""
    pairs: dict[str, str] = {}
    for record in stream.all("ABBREVIATED"):
        for number, text, _ in record.lines:
            for word, old, new in _REPLACE.findall(text.upper()):
                if expanded(word, ["REPLACE"]):
                    pairs |= _pairs(stream, number, "".join(old.split()), "".join(new.split()))
    return pairs


def _replacer(pairs: dict[str, str]) -> Callable[[str], str]:
    names = "|".join(re.escape(old).replace(r"\(", r"\s*\(\s*").replace(r"\)", r"\s*\)") for old in pairs)
    pattern = re.compile(rf"(?<!\w)(?:{names})(?!\w)")
    return lambda text: pattern.sub(lambda match: pairs["".join(match[0].split())], text) if pairs else text


def _pairs(stream: Stream, line: int, old: str, new: str) -> dict[str, str]:
    """THETA(CL,V)=THETA(1,2) is two replacements, as is THETA(CL,V)=THETA(1:2)."""
    labelled, numbered = (re.fullmatch(r"(\w+)\((.*)\)", each) for each in (old, new))
    if not (labelled and numbered):
        return {old: new}
    labels, numbers = labelled[2].split(","), numbered[2].split(",")
    if span := re.fullmatch(r"([0-9]{1,3})(?::|TO)([0-9]{1,3})", numbered[2]):
        numbers = list(map(str, range(int(span[1]), int(span[2]) + 1)))
    if len(labels) != len(numbers):
        raise stream.error(
            line, f"REPLACE {old} lets a data item choose among several values. Write that choice as IF statements."
        )
    return {f"{labelled[1]}({label})": f"{numbered[1]}({k})" for label, k in zip(labels, numbers, strict=True)}
