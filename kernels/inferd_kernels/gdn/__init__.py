"""Gated DeltaNet layers: causal convolution, delta rule and gated norm over a pool of state slots."""

from inferd_kernels.gdn.interface import GdnSequence, GdnShape, GdnStep, GdnWeights
from inferd_kernels.gdn.mixer import GatedDeltaNet

__all__ = ["GatedDeltaNet", "GdnSequence", "GdnShape", "GdnStep", "GdnWeights"]
