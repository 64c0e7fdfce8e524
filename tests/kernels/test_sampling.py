"""The sampler against a float64 reference that sorts, and its two implementations against each other."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from inferd_kernels.sampling import RowSettings, Sampler, top_logprobs
from inferd_kernels.sampling.plain import gumbel_noise

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
INTERPRETED = pytest.param("interpreted", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="runs compiled"))
FAST = ["plain", GPU]
ALL = [INTERPRETED, *FAST]
VOCAB = 2500
SETTINGS = [
    RowSettings(temperature=0),
    RowSettings(temperature=0.7, seed=-(2**63)),
    RowSettings(temperature=3, top_k=5, seed=2**64 - 1),
    RowSettings(temperature=3, top_k=700),
    RowSettings(temperature=2, top_p=0.3),
    RowSettings(temperature=2, top_p=0.0),
    RowSettings(temperature=2, min_p=0.4),
    RowSettings(temperature=4, top_k=40, top_p=0.5, min_p=0.3),
    RowSettings(temperature=0, repetition_penalty=1.7),
    RowSettings(temperature=0.3, presence_penalty=1.5),
    RowSettings(temperature=0.3, frequency_penalty=0.9, top_k=10**12),
    RowSettings(logit_bias={7: 100.0, 2400: 14.0, 9: -100.0}, banned_tokens=[7, 7], banned_before=12),
]


def probabilities(logits, settings, prompt=(), output=(), position=0, allowed=None):
    x = logits.double().numpy().copy()
    for token, bias in settings.logit_bias.items():
        x[token] += bias
    if position < settings.banned_before:
        x[list(settings.banned_tokens)] = -np.inf
    for token in {*prompt, *output}:
        x[token] *= settings.repetition_penalty ** (-1 if x[token] > 0 else 1)
    for token, count in Counter(output).items():
        x[token] -= settings.presence_penalty + settings.frequency_penalty * count
    if allowed is not None:
        x[~allowed] = -np.inf
    if settings.temperature == 0:
        return (np.arange(len(x)) == x.argmax()).astype(float)
    p = np.exp((x - x.max()) / settings.temperature)
    p[p < settings.min_p] = 0
    ranked = np.sort(p)[::-1]
    if settings.top_k > 0:
        p[p < ranked[: settings.top_k][-1]] = 0
    if settings.top_p < 1:
        p[p < ranked[np.searchsorted(ranked.cumsum(), settings.top_p * p.sum())]] = 0
    return p / p.sum()


def reference_draw(logits, settings, prompt, output, position, allowed=None):
    p = torch.from_numpy(probabilities(logits, settings, prompt, output, position, allowed))
    return int((p.log() + gumbel_noise(settings.seed, position, len(p))).argmax())


class Rows:
    """A sampler whose rows 1, 2, ... have the given settings, with lists in and out."""

    def __init__(self, kind, settings, vocab_size=VOCAB, prompt=(), output=()):
        torch.manual_seed(0)
        self.device = "cuda" if kind == "gpu" else "cpu"
        self.sampler = Sampler(len(settings) + 1, vocab_size, self.device, interpret=kind == "interpreted")
        for row, one in enumerate(settings, 1):
            self.sampler.set_row(row, one, prompt, output)

    def sample(self, logits, start, drafts=None, allowed=None, rows=None):
        """logits is [B, Q, V]; `allowed` masks each sequence's last logit row."""
        count, query_len, vocab_size = logits.shape
        mask_rows = torch.full((count, query_len), -1)
        masks = np.zeros((2, 32 * math.ceil(vocab_size / 32)), bool)
        if allowed is not None:
            masks[1, :vocab_size], mask_rows[:, -1] = allowed, 1
        arguments = (
            rows or list(range(1, count + 1)),
            np.zeros(count) + start,
            drafts,
            np.packbits(masks, 1, bitorder="little").view(np.int32),
            mask_rows.flatten(),
        )
        arguments = [None if x is None else torch.as_tensor(x).to(self.device, torch.int32) for x in arguments]
        self.call = lambda flat: self.sampler.sample(flat, *arguments)
        flat = logits.flatten(0, 1).to(self.device, copy=True)
        results = self.call(flat)
        torch.testing.assert_close(flat.cpu(), logits.flatten(0, 1), rtol=0, atol=0, equal_nan=True)
        return [x.tolist() for x in results]


@pytest.mark.parametrize("kind", ALL)
def test_each_setting_draws_what_the_reference_draws(kind):
    prompt, output = [0, 1, 2, 2499], [2, 3, 3, 4]
    rows = Rows(kind, SETTINGS, prompt=prompt, output=output)
    outputs = [list(output) for _ in SETTINGS]
    for position in range(11, 13 if kind == "interpreted" else 50):
        logits = 2 * torch.randn(len(SETTINGS), 1, VOCAB)
        logits[..., :6] = 9 + logits[..., :6] / 4
        logits = logits.bfloat16().float()  # for the ties
        allowed = (torch.rand(VOCAB) < 0.5).numpy() if position % 2 == 0 else None
        tokens, accepted, finite = rows.sample(logits, position - 1, allowed=allowed)
        for row, settings in enumerate(SETTINGS):
            outputs[row].append(reference_draw(logits[row, 0], settings, prompt, outputs[row], position, allowed))
        assert tokens == [x[-1:] for x in outputs]
        assert accepted == finite == [1] * len(SETTINGS)


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [0.01, 1, 5])
def test_a_replayed_graph_matches_pytorch_on_a_full_vocabulary(spread):
    vocab_size = 248_320
    settings = [*SETTINGS, RowSettings(top_k=50_000, top_p=0.9), RowSettings(top_k=20, top_p=0.95)]
    plain, gpu = Rows("plain", settings, vocab_size), Rows("gpu", [SETTINGS[0]] * len(settings), vocab_size)
    static = torch.zeros(len(settings), vocab_size, dtype=torch.bfloat16, device="cuda")
    gpu.sample(static[:, None].cpu(), 5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = gpu.call(static)
    for row, one in enumerate(settings, 1):
        gpu.sampler.set_row(row, one, [], [])
    for _ in range(4):
        logits = (spread * torch.randn(len(settings), 1, vocab_size)).bfloat16()
        static.copy_(logits[:, 0])
        graph.replay()
        assert [x.tolist() for x in results] == plain.sample(logits, 5)


@pytest.mark.parametrize("kind", ALL)
def test_a_seeded_request_says_the_same_with_any_drafts(kind):
    settings = RowSettings(top_k=4, top_p=0.9, seed=5, frequency_penalty=0.6, repetition_penalty=1.2)
    rows = Rows(kind, [settings], prompt=[1])
    logits, said = torch.randn(VOCAB) - 20 * (torch.arange(VOCAB) > 5), []
    for position in range(1, 12):
        said.append(reference_draw(logits, settings, [1], said, position))
    done = 0
    for right in (2, 0, 1, 2):
        drafts = [token + (step == right) for step, token in enumerate(said[done : done + 2])]
        (tokens,), (accepted,), _ = rows.sample(logits.expand(1, 3, -1), done, [drafts])
        assert accepted == right + 1
        assert tokens[:accepted] == said[done : done + accepted]
        done += accepted


@pytest.mark.parametrize("kind", ALL)
def test_broken_logits_are_reported_only_where_used(kind):
    rows = Rows(kind, [SETTINGS[0], SETTINGS[0], SETTINGS[7], SETTINGS[9]])
    logits = torch.zeros(5, 2, VOCAB)
    logits[:2, 1, -1], logits[:2, 0, 5] = torch.nan, -torch.inf
    logits[2, 0, 3], logits[3:] = torch.inf, torch.nan
    tokens, accepted, finite = rows.sample(logits, 0, [[0], [1], [0], [0], [0]], rows=[1, 2, 3, 4, 0])
    assert accepted[:2] == [2, 1]
    assert finite == [0, 1, 0, 0, 0]
    assert all(0 <= token < VOCAB for row in tokens for token in row)


@pytest.mark.parametrize("kind", ALL)
def test_a_grammar_outranks_a_ban_and_an_empty_one_stays_in_range(kind):
    banned = RowSettings(temperature=1e-5, top_k=3, top_p=0.5, banned_tokens=[2222], banned_before=2**40)
    rows = Rows(kind, [banned, replace(banned, temperature=0)])
    logits = torch.randn(2, 1, VOCAB)
    assert rows.sample(logits, 0, allowed=np.arange(VOCAB) == 2222)[0] == [[2222], [2222]]
    assert all(0 <= token < VOCAB for (token,) in rows.sample(logits, 0, allowed=np.zeros(VOCAB, bool))[0])


@pytest.mark.parametrize("kind", FAST)
def test_a_reused_row_forgets_its_last_request(kind):
    rows = Rows(kind, [RowSettings(temperature=0, presence_penalty=2, logit_bias={5: 50})], output=[1] * 40_000)
    rows.sampler.set_row(1, RowSettings(temperature=0, presence_penalty=2), [1], [])
    logits = (torch.arange(VOCAB) == 1).float().expand(1, 1, -1)
    assert [rows.sample(logits, start)[0] for start in (0, 1)] == [[[1]], [[0]]]


def check_frequencies(counts, expected):
    """Pearson's test, at a level of about one in 100,000 (Wilson and Hilferty's approximation)."""
    assert counts[expected == 0].sum() == 0
    counts, expected = counts[expected > 0], expected[expected > 0] * counts.sum()
    freedom = len(counts) - 1
    limit = freedom * (1 - 2 / (9 * freedom) + 4.3 * math.sqrt(2 / (9 * freedom))) ** 3
    assert ((counts - expected) ** 2 / expected).sum() < limit


@pytest.mark.parametrize("query_len", [1, 2])
@pytest.mark.parametrize("kind", FAST)
def test_pairs_of_tokens_follow_the_distribution(kind, query_len):
    draws, vocab_size = 8000 if kind == "gpu" else 1000, 8
    settings = RowSettings(temperature=1.3, top_k=5, top_p=0.85, presence_penalty=0.5)
    rows = Rows(kind, [replace(settings, seed=seed) for seed in range(draws)], vocab_size)
    logits = torch.linspace(1, -1, vocab_size)
    tokens, accepted, _ = rows.sample(logits.expand(draws, query_len, -1), 0, [[0]] * draws if query_len > 1 else None)
    assert query_len == 1 or 0.2 < np.mean(accepted) - 1 < 0.5
    following, _, _ = rows.sample(logits.expand(draws, 1, -1), np.array(accepted))
    counts = np.zeros((vocab_size, vocab_size))
    for first, count, second in zip(tokens, accepted, following, strict=True):
        counts[tuple((first[:count] + second)[:2])] += 1
    seconds = np.stack([probabilities(logits, settings, output=[token]) for token in range(vocab_size)])
    check_frequencies(counts, probabilities(logits, settings)[:, None] * seconds)


@pytest.mark.parametrize("varied", ["seed", "high seed", "position"])
def test_noise_is_gumbel_and_independent_between_neighbours(varied):
    arguments = {"seed": lambda i: (i, 7), "high seed": lambda i: (i << 32, 7), "position": lambda i: (7, i)}[varied]
    noise = torch.stack([gumbel_noise(*arguments(index), 1024) for index in range(200)])
    bins = (torch.exp(-torch.exp(-noise.double())) * 16).long()
    for first, second in ((bins[::2], bins[1::2]), (bins[:, ::2], bins[:, 1::2])):
        check_frequencies((16 * first + second).flatten().bincount().numpy(), np.full(256, 1 / 256))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (RowSettings(logit_bias=dict.fromkeys(range(301), 1.0)), "limit is 300"),
        (RowSettings(banned_tokens=range(33)), "limit is 32"),
        (RowSettings(logit_bias={VOCAB: 1.0}), "outside the vocabulary"),
        (RowSettings(banned_tokens=[-1]), "outside the vocabulary"),
        (RowSettings(temperature=math.nan), "temperature"),
        (RowSettings(min_p=1.5), "min_p"),
        (RowSettings(repetition_penalty=0), "repetition_penalty"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Rows("plain", [settings])


def test_top_logprobs():
    logits = torch.tensor([[0.1, 0.6, 0.3], [0.5, 0.2, 0.3]]).log() + 4
    chosen, tokens, values = top_logprobs(logits, torch.tensor([0, 2], dtype=torch.int32), 2)
    assert tokens.tolist() == [[1, 2], [0, 2]]
    torch.testing.assert_close(chosen.exp(), torch.tensor([0.1, 0.3]))
    torch.testing.assert_close(values.exp(), torch.tensor([[0.6, 0.3], [0.5, 0.3]]))
