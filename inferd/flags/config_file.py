"""Reads `--config FILE`: YAML with a flag's name for each key."""

import json
from pathlib import Path
from typing import NamedTuple

import yaml

MAX_CHARACTERS = 1 << 20
_NULL = "tag:yaml.org,2002:null"


class Entry(NamedTuple):
    name: str
    line: int
    text: str
    """A scalar as it was typed, so that `1.10` and `0123` stay as they are, or else JSON. Null is empty."""
    items: list[str] | None
    """The scalars of a list."""


def read_entries(path: Path) -> list[Entry]:
    """Raises `ValueError` with the cause."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"the file is longer than {MAX_CHARACTERS:,} characters")
        return _entries(text)
    except OSError as error:
        raise ValueError(f"cannot read the file: {error.strerror}") from None
    except UnicodeError:
        raise ValueError("the file is not UTF-8. Save it in that encoding") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a key.
        where = f"line {error.problem_mark.line + 1}" if error.problem_mark else "the file"
        raise ValueError(f"{where} is not YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        raise ValueError(f"the file is not YAML that JSON can express: {error}") from None


def _entries(text: str) -> list[Entry]:
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
        raise ValueError(
            "the file has an alias (*name), which can grow without bound. Write the value out, or quote it"
        )
    loader = yaml.SafeLoader(text)
    root = loader.get_single_node()
    if root is None or root.tag == _NULL:
        return []
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise ValueError("the file must have lines such as `max-model-len: 32768`")
    entries: dict[str, Entry] = {}
    for key, node in root.value:
        name, line = "--" + key.value.removeprefix("--"), key.start_mark.line + 1
        if name in entries:
            raise ValueError(f"lines {entries[name].line} and {line} both set {key.value[:80]!r}. Keep one")
        if isinstance(node, yaml.ScalarNode):
            entries[name] = Entry(name, line, "" if node.tag == _NULL else node.value, None)
            continue
        is_list = isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value)
        items = [item.value for item in node.value] if is_list else None
        entries[name] = Entry(name, line, json.dumps(loader.construct_document(node), default=str), items)
    return list(entries.values())
