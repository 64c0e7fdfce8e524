"""The limit on JSON of free form, which templates and grammars walk by recursion."""

from inferd.text.errors import InputError

MAX_DEPTH = 64


def check_depth(value: object, field: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        if not (level := [item for items in inner for item in items]):
            return
    raise too_deep(field)


def too_deep(field: str | None) -> InputError:
    return InputError(field, f"JSON may be nested at most {MAX_DEPTH} levels deep")
