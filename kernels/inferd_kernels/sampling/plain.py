"""Sampling in plain PyTorch, one row at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from inferd_kernels.sampling.settings import MAX_COUNT, SCORE_LIMIT, RowSettings


def _mix(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """Standard Gumbel noise for every token; the kernels compute the same function."""
    low, high, place = np.array([[seed & 0xFFFFFFFF], [seed >> 32 & 0xFFFFFFFF], [position]], np.uint32)
    first = _mix(_mix(_mix(low ^ np.uint32(0x9E3779B9)) + high) + place)
    second = _mix(_mix(_mix(place ^ np.uint32(0x7F4A7C15)) + low) + high)
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) ^ first) + second)
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * np.float32(2**-32), np.float32(1 - 2**-24))
    return -torch.from_numpy(uniform).neg_().log1p_().neg_().log_()


def _scores(logits: Tensor, settings: RowSettings, history: Tensor, position: int, mask: Tensor | None) -> Tensor:
    scores = logits.float().nan_to_num(nan=-math.inf, posinf=SCORE_LIMIT, neginf=-math.inf)
    if settings.logit_bias:
        scores[list(settings.logit_bias)] += torch.tensor(list(settings.logit_bias.values()))
    if position < settings.banned_before:
        scores[list(settings.banned_tokens)] -= SCORE_LIMIT
    if settings.penalized:
        repeated = torch.where(scores > 0, scores / settings.repetition_penalty, scores * settings.repetition_penalty)
        scores = torch.where(history != 0, repeated, scores)
        scores -= settings.frequency_penalty * history.clamp(min=0) + settings.presence_penalty * (history > 0)
    scores.clamp_(-SCORE_LIMIT, SCORE_LIMIT)
    if mask is not None:
        allowed = (mask[:, None] >> torch.arange(32)).flatten()[: len(scores)] & 1
        scores.masked_fill_(allowed == 0, -math.inf)
    return scores


def _draw(scores: Tensor, settings: RowSettings, position: int) -> int:
    if settings.greedy:
        return int(scores.argmax())
    scores = scores / settings.temperature
    floor = float(scores.max()) + math.log(settings.min_p) if settings.min_p > 0 else -math.inf
    if 0 < settings.top_k < len(scores):
        floor = max(floor, float(scores.topk(settings.top_k).values[-1]))
    if settings.top_p < 1:
        ranked = torch.from_numpy(np.sort(scores[scores >= floor].numpy())).flip(0)
        covered = ranked.softmax(0, dtype=torch.float64).cumsum(0)
        floor = float(ranked[int((covered[:-1] < settings.top_p).sum())])
    noisy = scores + gumbel_noise(settings.seed, position, len(scores))
    return int(noisy.masked_fill_(scores < floor, -math.inf).argmax())


def _count(history: Tensor, token: int) -> None:
    if 0 <= token < len(history):
        history[token] = min(max(int(history[token]), 0) + 1, MAX_COUNT)


class PlainSampler:
    def __init__(self, history: Tensor) -> None:
        self._history = history
        self._settings = [RowSettings(temperature=0.0)] * len(history)

    def set_row(self, row: int, settings: RowSettings) -> None:
        self._settings[row] = settings

    def sample(
        self, logits: Tensor, rows: Tensor, starts: Tensor, drafts: Tensor | None, masks: Tensor, mask_rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        query_len = len(logits) // len(rows)
        tokens, accepted, finite = [], [], []
        for index, (row, start) in enumerate(zip(rows.tolist(), starts.tolist(), strict=True)):
            settings, first = self._settings[row], index * query_len
            guesses = [] if drafts is None else drafts[index].tolist()
            history = self._history[row].clone()
            drawn = []
            for step, mask_row in enumerate(mask_rows[first : first + query_len].tolist()):
                if step and settings.penalized:
                    _count(history, guesses[step - 1])
                position = start + step + 1
                mask = masks[mask_row] if mask_row >= 0 else None
                drawn.append(
                    _draw(_scores(logits[first + step], settings, history, position, mask), settings, position)
                )
            count = 1 + next((step for step, guess in enumerate(guesses) if guess != drawn[step]), len(guesses))
            for token in drawn[:count] if settings.penalized else ():
                _count(self._history[row], token)
            tokens.append(drawn)
            accepted.append(count)
            finite.append(bool(logits[first : first + count].max() < math.inf))
        return torch.tensor(tokens).int(), torch.tensor(accepted).int(), torch.tensor(finite).int()
