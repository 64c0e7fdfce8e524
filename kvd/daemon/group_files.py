"""Keeps the pool's groups, pins and quotas in two files with the same content."""

import os
from pathlib import Path

from kvd.core.ram.entries import Entry, GroupEntry, decode_entries, encode_entries
from kvd.daemon.directory import GROUP_FILES

_MAX_BYTES = 64 << 20


def save_entries(directory: Path, entries: list[Entry]) -> None:
    data = encode_entries(entries)
    for name in GROUP_FILES:
        draft = directory / f"{name}.new"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o640), "wb") as file:
            file.write(data)
        draft.replace(directory / name)


def load_entries(directory: Path) -> list[Entry]:
    """The copy fills in only where the first file is damaged. Both are then written anew."""
    entries: dict[object, Entry] = {}
    for name in GROUP_FILES:
        intact, whole = decode_entries(_read(directory / name))
        for entry in intact:
            entries.setdefault(entry.group.tag if isinstance(entry, GroupEntry) else entry.scope, entry)
        if whole:
            break
    if entries and _read(directory / GROUP_FILES[0]) != _read(directory / GROUP_FILES[1]):
        save_entries(directory, list(entries.values()))
    return list(entries.values())


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES)
    except FileNotFoundError:
        return b""
