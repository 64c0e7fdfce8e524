import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from inferd.text import tokenizer as module
from inferd.text import windows
from inferd.text.detokenizer import Detokenizer, StopStrings
from inferd.text.effort import Abandoned, effort
from inferd.text.errors import InputError
from inferd.text.tokenizer import Tokenizer, TokenLimit
from tests.support.serving.vocabularies import GEMMA_SPECIAL, QWEN_PLAIN, QWEN_SPECIAL, pretrained

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
MARKERS = [*QWEN_SPECIAL, *QWEN_PLAIN, *GEMMA_SPECIAL]
texts = st.lists(st.sampled_from([*MARKERS, " the", "\n", "\n\n", " ", "<", "|>", "e", "\u0301", "日本", "🙂"])).map(
    "".join
)


class Counting:
    """A tokenizers backend that notes the text that it is asked to encode."""

    def __init__(self, backend):
        self.backend, self.texts = backend, []

    def encode_batch_fast(self, texts, **options):
        self.texts += texts
        return self.backend.encode_batch_fast(texts, **options)

    def encode_batch(self, texts, **options):
        self.texts += texts
        return self.backend.encode_batch(texts, **options)


def counted(family):
    tokenizer = Tokenizer(pretrained(family), " ".join(MARKERS))
    tokenizer._backend = Counting(tokenizer._backend)
    return tokenizer, tokenizer._backend.texts


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_remembered_pieces_give_the_ids_of_the_whole_text(family):
    tokenizer = Tokenizer(pretrained(family), " ".join(MARKERS))

    @seeded
    @given(texts, st.booleans())
    def check(text, special):
        assert tokenizer.encode(text, add_special_tokens=special) == pretrained(family).encode(
            text, add_special_tokens=special
        )

    check()


def test_awkward_added_tokens_do_not_change_the_ids():
    backend = Backend(models.BPE({char: id for id, char in enumerate("▁<>abcdx")}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    added = {"<a>": {}, "<b>": {"lstrip": True}, "<c>": {"rstrip": True}, "<d>": {}, "x<d": {}, "<a>x": {}}
    backend.add_tokens([AddedToken(text, normalized=False, **flags) for text, flags in added.items()])
    reference = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer = Tokenizer(reference, "<a><b><c><d>")

    @settings(seeded, max_examples=300)
    @given(st.lists(st.sampled_from([*added, " ", "x", "<"])).map("".join))
    def check(text):
        assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False)

    check()


def test_a_longer_chat_tokenises_only_what_is_new_and_each_salt_apart():
    tokenizer, seen = counted("qwen")
    chat = "".join(f"<|im_start|>user\nquestion {n}<|im_end|>\n" for n in range(50))
    tokenizer.encode(chat)
    seen.clear()
    tokenizer.encode(chat + "<|im_start|>user\nmore<|im_end|>\n")
    assert seen == ["<|im_start|>user\nmore"]
    tokenizer.encode(chat, cache_salt="another user")
    assert len(seen) > 50


def test_the_cache_forgets_the_oldest_pieces(monkeypatch):
    monkeypatch.setattr(module, "CACHE_BYTES", 12_000)
    tokenizer, seen = counted("qwen")
    for letter in "abacab":
        tokenizer.encode(letter * 1000)
    assert [text[0] for text in seen] == ["a", "b", "c", "b"]


def test_a_far_too_long_text_is_refused_from_its_beginning():
    tokenizer, seen = counted("qwen")
    for text in ("🙂" * 4_000_000, "<|im_end|>a" * 1_000_000):
        with pytest.raises(InputError, match="maximum context length is 100 tokens"):
            tokenizer.encode(text, limit=TokenLimit.of_context(100, "prompt"))
    assert sum(map(len, seen)) <= 2 * windows.WINDOW_CHARS


def test_tokenising_stops_for_a_client_that_has_left():
    tokenizer, seen = counted("qwen")
    (left := threading.Event()).set()
    with effort(left), pytest.raises(Abandoned):
        tokenizer.encode("word " * 1_000_000)
    assert len(seen) == 2


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_a_text_that_is_tokenised_in_windows_gets_the_ids_of_the_whole(family, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 200)
    monkeypatch.setattr(windows, "_MARGIN_CHARS", 30)
    runs = st.tuples(st.sampled_from([" the", "\n", " ", "er", "e\u0301", "🙂", "12", "<think>"]), st.integers(1, 300))

    @seeded
    @given(st.lists(runs, max_size=8).map(lambda runs: "".join(text * count for text, count in runs)))
    def check(text):
        parts = list(windows.encode_in_windows(pretrained(family).backend_tokenizer, text))
        assert [id for part in parts for id in part] == pretrained(family).encode(text, add_special_tokens=False)
        assert len(parts) >= len(text) // 400

    check()


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_text_comes_back_token_by_token_in_whole_characters(family):
    tokenizer = Tokenizer(pretrained(family))

    @seeded
    @given(texts)
    def check(text):
        ids = tokenizer.encode(text)
        detokenizer = Detokenizer(tokenizer, tokenizer.encode("é🙂"), ())
        pieces = [detokenizer.add(id) for id in ids]
        assert "".join(pieces) == tokenizer.decode(ids)
        assert b"".join(map(tokenizer.token_bytes, ids)) == tokenizer.decode(ids).encode()

    check()


def test_broken_bytes_and_ids_past_the_vocabulary_are_survived():
    tokenizer = Tokenizer(pretrained("qwen"))
    ids = [*tokenizer.encode("🙂")[:1] * 70, tokenizer.size + 5, *tokenizer.encode("a🙂")[:-1]]
    detokenizer = Detokenizer(tokenizer, [], ())
    assert "".join(map(detokenizer.add, ids)) + detokenizer.rest() == "\ufffd" * 70 + "a\ufffd"


def test_the_space_before_a_word_survives_a_decoder_that_strips_it():
    backend = Backend(models.WordLevel({"▁a": 0, "▁b": 1}, unk_token="▁a"))
    backend.decoder = decoders.Metaspace()
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert list(map(Detokenizer(tokenizer, [0], ()).add, [1, 0])) == [" b", " a"]
    assert tokenizer.token_bytes(1) == b" b"


@seeded
@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4), st.booleans())
def test_text_ends_at_the_first_stop_string_and_none_of_it_leaks(chunks, stop, include):
    stops, given_out = StopStrings([stop], include), ""
    for chunk in chunks:
        given_out += stops.feed(chunk)
        if stops.matched:
            break
    before, found, _ = "".join(chunks).partition(stop)
    assert (given_out + stops.held, stops.matched) == (before + found * include, found or None)
    assert stop.startswith(stops.held)


@seeded
@given(st.text("ab", max_size=20), st.lists(st.text("ab", min_size=2, max_size=5), min_size=1, max_size=5))
def test_of_several_stop_strings_the_one_that_is_whole_first_ends_the_text(text, strings):
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(strings))), len(text))
    for chunks in ([text], text):
        stops = StopStrings(strings, include_stop=True)
        given_out = "".join(stops.feed(chunk) for chunk in chunks if not stops.matched)
        assert given_out + stops.held == text[:end]


def test_nearly_matching_stop_strings_are_looked_up_twice_a_character_at_most(monkeypatch):
    stops, looked_up = StopStrings(["a" * 1000 + chr(0x100 + n) for n in range(64)], include_stop=False), []
    monkeypatch.setattr(
        stops, "_begins_a_stop", lambda text, ask=stops._begins_a_stop: looked_up.append(1) or ask(text)
    )
    text = ("a" * 1500 + "b") * 3
    assert "".join(map(stops.feed, text)) == text and len(looked_up) <= 2 * len(text)
