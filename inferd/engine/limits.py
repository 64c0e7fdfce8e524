"""The sizes that the scheduler keeps to and the device's buffers are made for."""

from dataclasses import dataclass

from inferd.models.cache_groups import BLOCK_TOKENS, blocks_for

STEPS_IN_FLIGHT = 2
SCORED_ROWS = 128
"""Prompt logprobs are computed so many tokens at a time."""
VERIFIED_TOKENS = (16, 32, 64, 128)
"""The choices for `Limits.verified_tokens`."""
_PIECEWISE_SIZES = (*range(128, 1024, 128), *range(1024, 2049, 256), *range(2112, 4160, 256), *range(4160, 8257, 512))
"""Long chunks are multiples of 2,048 tokens, and the 64 beyond are for their riders."""
_SLIGHT_PADDING = 1 / 40


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_seqs: int
    max_batched_tokens: int
    max_drafts: int
    max_image_tokens: int = 0
    """Of one image; 0 without a vision tower."""
    has_mutual_images: bool = False
    """An image's tokens see each other, so a step that computes one of them computes all after it too."""
    verified_tokens: int = VERIFIED_TOKENS[-1]
    """Up to so many tokens, a step costs little more than reading the weights, so drafts are nearly free."""
    launch_bound_tokens: int = 0
    """Up to so many tokens, a step's kernels take longer to launch one by one than to run; 0 without graphs."""

    @property
    def max_blocks(self) -> int:
        """Of one sequence. Steps in flight may write drafts past its last token."""
        return blocks_for(self.max_model_len + STEPS_IN_FLIGHT * (self.max_drafts + 1))

    @property
    def batch_sizes(self) -> list[int]:
        """A decode batch is padded to the next of these."""
        sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 256, 32), *range(256, self.max_seqs, 64)]
        return [size for size in sizes if size < self.max_seqs] + [self.max_seqs]

    @property
    def short_prefill_sizes(self) -> list[int]:
        """A step of one chunk is padded to the next of these, if there is one."""
        most = min(self.max_batched_tokens, self.max_blocks * BLOCK_TOKENS)
        return [size for size in (64, 128, 192, 256, 384) if size <= most]

    @property
    def rider_sizes(self) -> list[int]:
        """Sequences that decode in a short prefill's step are padded to the next of these, if there is one.

        Each makes a graph with each short size, so they are few.
        """
        most = self.max_seqs - 1
        return sorted({self.batch_size_for(min(seqs, most)) for seqs in (8, 32, 128)}) if most else []

    @property
    def piecewise_sizes(self) -> list[int]:
        """Those at which a forward pass is captured in pieces. A busy host launches at half its speed."""
        sizes = [size for size in _PIECEWISE_SIZES if size < self.max_batched_tokens] + [self.max_batched_tokens]
        return [size for size in sizes if size <= 2 * self.launch_bound_tokens]

    def piecewise_size_for(self, tokens: int) -> int:
        """To which of those a step is padded, or 0."""
        size = next((size for size in self.piecewise_sizes if size >= tokens), 0)
        return size if tokens <= self.launch_bound_tokens or size <= tokens * (1 + _SLIGHT_PADDING) else 0

    def batch_size_for(self, seqs: int) -> int:
        return next(size for size in self.batch_sizes if size >= seqs)

    def drafts_for(self, seqs: int) -> int:
        return max(0, min(self.max_drafts, self.verified_tokens // self.batch_size_for(seqs) - 1))

    def decode_tokens(self, size: int) -> int:
        return size * (self.drafts_for(size) + 1)

    @property
    def max_decode_tokens(self) -> int:
        return max(map(self.decode_tokens, self.batch_sizes))

    @property
    def max_drafting_seqs(self) -> int:
        return max((size for size in self.batch_sizes if self.drafts_for(size)), default=0)
