"""The child process of `trial`. Its arguments name the special tokens, and it answers each line with a line."""

import functools
import json
import os
import random
import re
import resource
import signal
import string
import sys
import threading
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

_STACK_BYTES = 2 << 20  # A quarter of the usual, so that what passes here has room to spare in the engine.
_WORDS = 4096
_WALK_STEPS = 24
# A real vocabulary has up to 64 times as many words, so a step here gets a part of the engine's 200,000.
_LIMITS = LLParserLimits(step_lexer_fuel=50_000, max_lexer_states=10_000, verbose_errors=False)


class _MadeUpVocabulary:
    """Every byte, and random words in the kinds of characters that patterns tell apart."""

    bos_token_id = None

    def __init__(self) -> None:
        rng, kinds = random.Random(0), [string.ascii_lowercase, string.ascii_letters, string.digits, string.printable]
        words = {"".join(rng.choices(kinds[n % len(kinds)], k=rng.randint(2, 12))) for n in range(_WORDS)}
        self.tokens = [*(bytes([byte]) for byte in range(255)), *(word.encode() for word in sorted(words))]
        self.tokens += [b"\xff" + name.encode() for name in sys.argv[1:]]
        self.eos_token_id = len(self.tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@functools.cache
def _vocabulary() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_MadeUpVocabulary()))


def _problem(lark: str, walks: list[str]) -> str:
    place = LLMatcher(_vocabulary(), lark, log_level=0, limits=_LIMITS)
    if place.is_error():
        # The cause stands between its place in, and an excerpt of, a grammar that the user never saw.
        return re.sub(r"\Aat \d+\(\d+\): |\n +\d+ \| .*", "", place.get_error(), flags=re.DOTALL)
    if all(_can_walk(place.deep_copy(), text) for text in walks):
        return ""
    return "too complex: following it token by token would take too long"


def _can_walk(place: LLMatcher, text: str) -> bool:
    """llguidance builds a pattern's automaton only as masks need it, so one that explodes still compiles at once."""
    vocabulary, rng = _vocabulary(), random.Random(0)
    for byte in text.encode():
        if place.is_stopped() or not place.compute_logit_bias()[byte]:
            break
        place.consume_token(byte)
    for _ in range(0 if text else _WALK_STEPS):
        allowed = place.compute_logit_bias()[: vocabulary.eos_token]
        if place.is_stopped() or not allowed.strip(b"\0"):
            break
        start = rng.randrange(len(allowed))
        skipped = len(allowed) - len((allowed[start:] + allowed[:start]).lstrip(b"\0"))
        place.consume_token((start + skipped) % len(allowed))
    return not place.is_error()


def _answer() -> None:
    _vocabulary()  # No trial should pay for it.
    for line in sys.stdin:
        lark, walks, limit_s = json.loads(line)
        started_s = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, limit_s)  # Its signal ends the process.
        cause = _problem(lark, walks)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([" ".join(cause.split())[:300], time.process_time() - started_s]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(5)  # Running replies go first.
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer).start()
