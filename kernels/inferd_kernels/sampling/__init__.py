"""Sampling and draft acceptance on the device."""

from inferd_kernels.sampling.sampler import Sampler, top_logprobs
from inferd_kernels.sampling.settings import MAX_BANNED_TOKENS, MAX_BIASES, RowSettings

__all__ = ["MAX_BANNED_TOKENS", "MAX_BIASES", "RowSettings", "Sampler", "top_logprobs"]
