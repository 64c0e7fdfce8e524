"""Reads JSON from a request, and names the field when it is wrong."""

import functools
import re
from array import array
from collections.abc import Collection, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from inferd.api.requests.schema import TEXT_ONLY, UNSUPPORTED, Addressed
from inferd.engine.messages import packed
from inferd.text.errors import InputError

MAX_DEPTH = 64
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{},]', re.DOTALL)
_MAX_SCANNED_TOKENS = 200_000
_NULL = msgspec.Raw(b"null")

T = TypeVar("T")
Body = TypeVar("Body", bound=Addressed)


def decode_body(data: bytes, kind: type[Body]) -> Body:
    body = decode(data, _with_unsupported(kind))
    for name in UNSUPPORTED:
        if bytes(getattr(body, name)) not in (b"null", b"false", b'""', b"[]", b"{}"):
            raise InputError(name, TEXT_ONLY if name == "audio" else "inferd does not support this field")
    return body


def decode(data: bytes | msgspec.Raw, kind: type[T], field: str = "") -> T:
    """`field` is where `data` lies in the request."""
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise _invalid(error, field) from None
    except RecursionError:
        raise _too_deep(_field_at(bytes(data), len(data), field)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        end, problem = _locate(bytes(data), str(error))
        raise InputError(_field_at(bytes(data), end, field), problem) from None


def convert(value: object, kind: type[T], field: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _invalid(error, field) from None


def check_depth(value: object, field: str) -> None:
    """For JSON of free form, which templates and grammars walk by recursion."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        if not (level := [item for items in inner for item in items]):
            return
    raise _too_deep(field)


def check_token_ids(ids: Collection[int], vocab_size: int, field: str) -> None:
    if ids and not (min(ids) >= 0 and max(ids) < vocab_size):
        bad = next(id for id in ids if not 0 <= id < vocab_size)
        raise InputError(field, f"token id {bad} is outside the vocabulary, 0 to {vocab_size - 1}")


def decode_prompts(data: msgspec.Raw, vocab_size: int) -> Sequence[str | Sequence[int]]:
    if (plain := _plain_ids(bytes(data), vocab_size)) is not None:
        return [plain]
    shape = re.match(rb"(\[?)\s*(.?)", data)
    assert shape is not None
    ids: Any = list[Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]]
    if not shape[1]:
        return [decode(data, str, "prompt")]
    if shape[2] == b'"':
        return decode(data, list[str], "prompt")
    return decode(data, list[ids], "prompt") if shape[2] == b"[" else [decode(data, ids, "prompt")]


def _plain_ids(data: bytes, vocab_size: int) -> array | None:
    """Reads valid JSON that is one list of ids in range, without making an object for each. Otherwise gives None."""
    if data.translate(None, b"0123456789, \t\r\n") != b"[]" or b"," not in data:
        return None
    ids = np.fromstring(data[1:-1], np.int64, sep=",")  # A number that is too long becomes the largest.
    return packed(ids.astype(np.uint32).tobytes()) if ids.max() < vocab_size else None


@functools.cache
def _with_unsupported(kind: type[Body]) -> type[Body]:
    fields = [(name, msgspec.Raw, _NULL) for name in UNSUPPORTED]
    return msgspec.defstruct(kind.__name__, fields, bases=(kind,), kw_only=True)  # type: ignore[return-value]


def _invalid(error: msgspec.ValidationError, field: str) -> InputError:
    problem, path = re.fullmatch(r"(.*?)(?: - at (?:`key` in )?`\$(.*)`)?", str(error), re.DOTALL).groups("")  # type: ignore[union-attr]
    if missing := re.fullmatch("Object missing required field `(.*)`", problem):
        problem, path = "this field is required", f"{path}.{missing[1]}"
    return InputError((field + path).lstrip(".") or None, problem[:200])


def _too_deep(field: str | None) -> InputError:
    return InputError(field, f"JSON may be nested at most {MAX_DEPTH} levels deep")


def _locate(data: bytes, message: str) -> tuple[int, str]:
    """The byte at which JSON is broken, and how."""
    if offset := re.search(r"\(byte (\d+)\)", message):
        return int(offset[1]), message
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return error.start, "not valid UTF-8"
    # msgspec takes a lone surrogate near the end for truncation.
    if lone := re.compile(rb"\\u[dD][89abAB]..(?!\\u)").search(data, max(0, len(data) - 16)):
        return lone.start(), "JSON is malformed: a lone surrogate"
    return len(data), message


def _field_at(data: bytes, end: int, field: str) -> str | None:
    """The field that a reader of this JSON is in at byte `end`, or once it is nested too deeply."""
    path: list[int | bytes | None] = []
    for count, match in enumerate(_TOKEN.finditer(data, 0, end)):
        token = match[0]
        if count > _MAX_SCANNED_TOKENS or len(path) > MAX_DEPTH:
            path = path[:1] if len(path) > MAX_DEPTH else []
            break
        if token in b"[{":
            path.append(0 if token == b"[" else None)
        elif path and token in b"]}":
            path.pop()
        elif path and token == b",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            path[-1] = token.strip(b'"')[:64]
    steps = (f".{s.decode(errors='replace')}" if isinstance(s, bytes) else f"[{s}]" for s in path if s is not None)
    return (field + "".join(steps)).lstrip(".") or None
