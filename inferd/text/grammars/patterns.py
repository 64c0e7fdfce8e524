"""The patterns and formats of JSON schemas, as regular expressions that llguidance matches against a whole string."""

import re
from itertools import accumulate

from llguidance import regex_to_lark

from inferd.text.grammars.trial import grammar_problem

MAX_PATTERN_CHARS = 4096
_ANY = "(?s:.*)"
_PART = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?(?::|P?<\w+>)|.", re.DOTALL)
# Within brackets these are plain characters to JavaScript, and operators to llguidance.
_SET_OPERATOR = re.compile(r"\[|&&|--|~~")
# To Rust these classes cover all of Unicode, and in a pattern ASCII alone.
_WORD = r"\p{Alpha}\pM\p{Nd}\p{Pc}\p{JoinC}"
_UNICODE = {r"\d": r"\p{Nd}", r"\D": r"\P{Nd}", r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]"}
_RUST_PARTS = _UNICODE | {r"\A": "^", r"\z": "$"}

_DATE = r"\d{4}-((0[13578]|1[02])-31|(0[13-9]|1[0-2])-30|(0[1-9]|1[0-2])-(0[1-9]|[12]\d))"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([Zz]|[+-]{_CLOCK})"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _ipv6() -> str:
    def groups(fewest: int, most: int, last: str = f"{_HEX}{{1,4}}") -> str:
        return f"(({_HEX}{{1,4}}:){{{max(fewest - 1, 0)},{most - 1}}}{last}){'' if fewest else '?'}" if most > 0 else ""

    shortened = [
        f"{groups(before, before)}::({groups(0, 7 - before)}|{groups(0, 6 - before, _IPV4)})" for before in range(8)
    ]
    return "|".join([groups(8, 8), groups(7, 7, _IPV4), *shortened])


FORMATS = {
    name: f"^({body})$"
    for name, body in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": r"P(\d+W|(\d+[YMD])+(T(\d+[HMS])+)?|T(\d+[HMS])+)",
        "email": rf"{_ATOM}(\.{_ATOM})*@({_HOST}|\[{_IPV4}\])",
        "hostname": _HOST,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:([\w.~!$&'()*+,;=:@/?#\[\]-]|%{_HEX}{{2}})*",
    }.items()
}
"""Each as a pattern."""


def whole_match(pattern: str) -> str:
    """The expression for the strings in which the pattern is found. Raises `ValueError` if it cannot be enforced."""
    parts = _parts(pattern)
    if any(part[0] == "[" and _SET_OPERATOR.search(re.sub(r"\\.", "x", part[1:])) for part in parts):
        raise ValueError("escape [, && and -- within a pattern's brackets")
    expression = regex_to_lark(_anchored(parts), "dw")
    if problem := grammar_problem(f"start: /{expression}/", walks=[""]):
        raise ValueError(problem)
    return expression


def from_rust(regex: str, flags: str = "") -> str:
    """A part for a pattern, of the texts that an expression in Rust's syntax matches whole. Raises `ValueError`."""
    if leading := re.match(r"\(\?([a-z]+)\)", regex):
        flags, regex = flags + leading[1], regex[leading.end() :]
    if not set(flags) <= set("imsu"):
        raise ValueError("a flag is not supported")
    whole = _anchored(list(map(_rust_part, _parts(regex))), around="")
    return f"(?{''.join(sorted(set(flags)))}:{whole})" if flags else whole


def _parts(pattern: str) -> list[str]:
    if len(pattern) > MAX_PATTERN_CHARS:
        raise ValueError(f"a pattern may have {MAX_PATTERN_CHARS} characters")
    return _PART.findall(pattern)


def _rust_part(part: str) -> str:
    if part[0] == "(":
        return "(?:" if part[1:] else part  # A name could come to stand twice.
    if part[0] != "[":
        return _RUST_PARTS.get(part, part)
    if part in ("[", "[]", "[^]"):
        raise ValueError("brackets are not closed, or begin with ]")
    return re.sub(r"\\.", lambda escape: _WORD if escape[0] == r"\w" else _UNICODE.get(escape[0], escape[0]), part)


def _anchored(parts: list[str], around: str = _ANY, depth_left: int = 4) -> str:
    """`around` stands at each end that has no anchor."""
    choices = []
    for choice in _choices(parts):
        if depth_left and _is_one_group(choice):
            choices.append(_anchored(choice[1:-1], around, depth_left - 1))
            continue
        starts, ends = choice[:1] == ["^"], choice[-1:] == ["$"]
        inner = choice[starts : len(choice) - ends]
        if "^" in inner or "$" in inner:
            raise ValueError("a pattern may have ^ and $ only at its ends")
        choices.append(f"{'' if starts else around}(?:{''.join(inner)}){'' if ends else around}")
    return f"(?:{'|'.join(choices)})"


def _choices(parts: list[str]) -> list[list[str]]:
    choices: list[list[str]] = [[]]
    depth = 0
    for part in parts:
        depth += _nesting(part)
        if part == "|" and not depth:
            choices.append([])
        else:
            choices[-1].append(part)
    return choices


def _is_one_group(parts: list[str]) -> bool:
    is_enclosed = parts[:1] in (["("], ["(?:"]) and parts[-1] == ")" and parts[1] != "?"
    return is_enclosed and all(accumulate(map(_nesting, parts[:-1])))


def _nesting(part: str) -> int:
    return (part[0] == "(") - (part == ")")
