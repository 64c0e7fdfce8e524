"""Writes a daemon's lookups as a trace that `kvd replay` reads."""

import hashlib
import os
from typing import BinaryIO

import msgspec

from kvd.sizing.events import Asked, Model, split_keys

_ID_BYTES = 6  # Any JSON reader keeps such a number exact.


class Recorder:
    """A trace has one model's prompts: those of `namespace`, or of the first that is asked for."""

    def __init__(self, file: BinaryIO, namespace: str | None) -> None:
        self.namespace, self.prompts, self.passed_over = namespace, 0, 0
        self._file = file
        self._first: tuple[Model, float] | None = None
        # Whoever guesses a text can work out its keys. The ids hide them behind a secret that is never written down.
        self._secret = os.urandom(16)

    def take(self, asked: Asked) -> None:
        if self._first is None and self.namespace in (None, asked.model.namespace):
            self._first, self.namespace = (asked.model, asked.time_s), asked.model.namespace
        if self._first is None or asked.model != self._first[0]:
            self.passed_over += 1
            return
        model, began_s = self._first
        ids = [
            hashlib.blake2b(key, digest_size=_ID_BYTES, key=self._secret).digest() for key in split_keys(asked.chain)
        ]
        line = {
            "timestamp": round(1000 * (asked.time_s - began_s)),
            "input_length": len(ids) * model.block_tokens,
            "block_tokens": model.block_tokens,
            "token_bytes": -(-model.block_bytes // model.block_tokens),
            "snapshot_bytes": model.snapshot_bytes,
            "hash_ids": list(map(int.from_bytes, ids)),
        }
        self._file.write(msgspec.json.encode(line) + b"\n")
        self.prompts += 1
