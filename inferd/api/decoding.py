"""Reads JSON from a request, and names the field when a value is wrong.

As in vLLM, a value may come in another spelling, such as 20.0 for an integer.
"""

import functools
from collections.abc import Collection, Iterator
from typing import TypeVar

import msgspec
import numpy as np

from inferd.api.core.request import TEXT_ONLY, Addressed
from inferd.text.errors import InputError
from inferd.text.nesting import too_deep

MAX_VALUES = 500_000
_SLICE_BYTES = 64 << 10
_NULL = msgspec.Raw(b"null")

T = TypeVar("T")
Body = TypeVar("Body", bound=Addressed)


def decode_body(data: bytes, kind: type[Body]) -> Body:
    _check_values(data, kind)
    body = decode(data, _with_refused(kind))
    for name in kind.refused:
        if bytes(getattr(body, name)) not in (b"null", b"false", b'""', b"[]", b"{}"):
            raise InputError(name, TEXT_ONLY if name == "audio" else "inferd does not support this field")
    return body


def decode(data: bytes | msgspec.Raw, kind: type[T], field: str = "") -> T:
    """`field` is where `data` lies in the request."""
    data = bytes(data)
    if b"\\u" in data[-16:]:  # Without room behind it, a lone surrogate would be reported as truncated input.
        data += b" " * 6
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid(error, field) from None
    except msgspec.DecodeError as error:
        raise InputError(field or None, str(error)) from None
    except UnicodeDecodeError:
        raise InputError(field or None, "the JSON is not valid UTF-8") from None
    except RecursionError:
        raise too_deep(field or None) from None


def convert(value: object, kind: type[T], field: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid(error, field) from None


def check_token_ids(ids: Collection[int], vocab_size: int, field: str) -> None:
    if ids and not (min(ids) >= 0 and max(ids) < vocab_size):
        bad = next(id for id in ids if not 0 <= id < vocab_size)
        raise InputError(field, f"token id {bad} is outside the vocabulary, 0 to {vocab_size - 1}")


def count_values(data: bytes) -> int:
    """The items of all lists and objects in this JSON. An empty one counts as if it had one."""
    return sum(map(count_value_starts, outside_strings(data)))


def count_value_starts(data: bytes) -> int:
    """Searching is many times faster than counting, and an image's base64 has none of these."""
    chars = np.frombuffer(data, np.uint8)
    return sum(int(np.count_nonzero(chars == sign)) for sign in b",[{" if sign in data)


def outside_strings(data: bytes) -> Iterator[bytes]:
    """JSON without its strings, in parts that take little time each, so that other threads get their turns."""
    within, escape = False, b""
    for start in range(0, len(data), _SLICE_BYTES):
        text = escape + data[start : start + _SLICE_BYTES]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        stretches = text.split(b'"') if b'"' in text else [text]
        yield b"".join(stretches[within::2])
        within ^= len(stretches) % 2 == 0


def _check_values(data: bytes, kind: type[Body]) -> None:
    """Decoding makes an object of each value, and no other thread can run meanwhile."""
    if len(data) <= MAX_VALUES or (count := count_values(data)) <= MAX_VALUES:
        return
    # Fields that stay undecoded, such as prompts of token ids, are bounded by whoever reads them.
    if (undecoded := _undecoded_fields(kind)).__struct_fields__:
        count -= sum(count_values(bytes(field)) for field in msgspec.structs.astuple(decode(data, undecoded)))
    if count > MAX_VALUES:
        raise InputError(None, f"the body has {count} JSON values, and the limit is {MAX_VALUES}", "too_many_values")


@functools.cache
def _undecoded_fields(kind: type[Body]) -> type[msgspec.Struct]:
    names = [field.name for field in msgspec.structs.fields(kind) if field.type is msgspec.Raw]
    return msgspec.defstruct(kind.__name__, [(name, msgspec.Raw, _NULL) for name in names])


@functools.cache
def _with_refused(kind: type[Body]) -> type[Body]:
    fields = [(name, msgspec.Raw, _NULL) for name in kind.refused]
    return msgspec.defstruct(kind.__name__, fields, bases=(kind,), kw_only=True)  # type: ignore[return-value]


def _invalid(error: msgspec.ValidationError, field: str) -> InputError:
    """msgspec gives the place only as the end of its message, in the form " - at `$.messages[0].role`"."""
    problem, found, place = str(error).rpartition(" - at `")
    if not found:
        problem, place = place, ""
    place = field + place.partition("$")[2].removesuffix("`")
    if problem.startswith("Object missing required field"):
        problem, place = "this field is required", f"{place}.{problem.split('`')[1]}"
    return InputError(place.lstrip(".")[:200] or None, problem[:200])
