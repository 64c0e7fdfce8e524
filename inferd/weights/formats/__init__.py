"""Weight formats, one a file, and the choice between them."""

from typing import Any

from inferd.errors import StartupError
from inferd.weights.formats.base import Matrix, Scheme, WeightFormat
from inferd.weights.formats.dense import DenseFormat


class Unquantized:
    identity = "dense"

    def format_of(self, matrix: Matrix) -> WeightFormat:
        return DenseFormat()


def select_scheme(quantization_config: dict[str, Any] | None, quantization: str | None) -> Scheme:
    """The scheme for config.json's `quantization_config` and the `--quantization` flag."""
    if quantization_config or quantization:
        raise StartupError("quantised weights are not supported")
    return Unquantized()
