"""How a model wants its images: their size in tokens, and the range of their values.

The settings have the names and the precedence that transformers gives them. The two rules for the size are
transformers' own, and are imported only when they are needed, since that is slow.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from inferd.config import EngineConfig
from inferd.errors import StartupError
from inferd.weights.files import read_settings
from inferd.weights.overrides import overridden

MAX_PIXELS = 64 << 20
"""Of an image, as it is sent and after it is resized."""
_MAX_ASPECT_RATIO = 200  # Qwen's rule refuses more.

_Pixels = Annotated[int, Meta(ge=1, le=MAX_PIXELS)]
_Side = Annotated[int, Meta(ge=1, le=256)]
_Mean = Annotated[float, Meta(ge=-1e6, le=1e6)]
_Positive = Annotated[float, Meta(ge=1e-6, le=1e6)]
_Byte = Annotated[int, Meta(ge=0, le=255)]
# msgspec 0.23 crashes on a tuple of fixed length that shares a union with a bounded number.
_THREE = Meta(min_length=3, max_length=3)
Colours = tuple[float, float, float]


class _Size(Struct):
    """Despite their names, these count an image's pixels."""

    shortest_edge: _Pixels | None = None
    longest_edge: _Pixels | None = None


class ProcessorKwargs(Struct):
    """What a processor's config, `--mm-processor-kwargs` or a request may set. Null leaves a value as it was."""

    max_soft_tokens: Literal[70, 140, 280, 560, 1120] | None = None
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    size: _Size | None = None
    resample: Annotated[int, Meta(ge=0, le=5)] | None = None
    do_rescale: bool | None = None
    rescale_factor: _Positive | None = None
    do_normalize: bool | None = None
    image_mean: _Mean | Annotated[tuple[_Mean, ...], _THREE] | None = None
    image_std: _Positive | Annotated[tuple[_Positive, ...], _THREE] | None = None
    images_kwargs: "ProcessorKwargs | None" = None


class _ImageIo(Struct):
    rgba_background_color: tuple[_Byte, _Byte, _Byte] | None = None


class MediaIoKwargs(Struct):
    """What `--media-io-kwargs` or a request may set."""

    image: _ImageIo | None = None


class Processing(Struct, frozen=True, kw_only=True):
    template_writes_frame: ClassVar[bool]
    """Whether the tokens around an image's own are the chat template's business, and not the processor's."""

    token_ids: tuple[int, int, int]
    """The token before an image, the one that fills its place, and the one after it."""
    patch_pixels: int
    merge: int
    """The patches along a token's side."""
    resample: int = 3
    """One of Pillow's filters. 3 is bicubic."""
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = False
    image_mean: float | Colours = 0.0
    image_std: float | Colours = 1.0
    background: tuple[int, int, int] = (255, 255, 255)
    """What shows where an image is transparent."""

    @property
    def token_side_pixels(self) -> int:
        return self.patch_pixels * self.merge

    @property
    def max_tokens(self) -> int:
        """No image has more."""
        raise NotImplementedError

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """Both are multiples of `token_side_pixels`. Raises `ValueError` for a shape that the model cannot take."""
        raise NotImplementedError

    def scale_and_shift(self) -> tuple[Colours, Colours]:
        """The tower takes `byte * scale + shift`."""
        factor = self.rescale_factor if self.do_rescale else 1.0
        mean, std = map(_colours, (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0))
        scale = (factor / std[0], factor / std[1], factor / std[2])
        return scale, (-mean[0] / std[0], -mean[1] / std[1], -mean[2] / std[2])

    def changed(self, kwargs: ProcessorKwargs | None, media_io: MediaIoKwargs | None = None) -> Self:
        """Settings of the other family change nothing."""
        if media_io and media_io.image and (background := media_io.image.rgba_background_color):
            return replace(self, background=background).changed(kwargs)
        if kwargs is None:
            return self
        size = kwargs.size or _Size()
        given = asdict(kwargs)
        given["min_pixels"] = kwargs.min_pixels or size.shortest_edge
        given["max_pixels"] = kwargs.max_pixels or size.longest_edge
        own = {name: given[name] for name in self.__struct_fields__ if given.get(name) is not None}
        return replace(self, **own).changed(kwargs.images_kwargs)


class QwenProcessing(Processing, frozen=True, kw_only=True):
    """An image keeps its size, within bounds. The defaults are those that Qwen3.5 and 3.6 are published with."""

    template_writes_frame = True

    min_pixels: int = 1 << 16
    max_pixels: int = 1 << 24
    do_normalize: bool = True
    image_mean: float | Colours = 0.5
    image_std: float | Colours = 0.5

    @property
    def max_tokens(self) -> int:
        fewest, most = (pixels / self.token_side_pixels**2 for pixels in (self.min_pixels, self.max_pixels))
        # The sides of an image that is enlarged are rounded up, and a thin one keeps one whole row.
        enlarged = fewest + math.sqrt(fewest * _MAX_ASPECT_RATIO) + math.sqrt(fewest / _MAX_ASPECT_RATIO) + 1
        return int(max(most, enlarged, math.sqrt(most * _MAX_ASPECT_RATIO)))

    def resized(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        return smart_resize(height, width, self.token_side_pixels, self.min_pixels, self.max_pixels)


class GemmaProcessing(Processing, frozen=True, kw_only=True):
    """Every image is scaled to fill one budget of tokens."""

    template_writes_frame = False

    max_soft_tokens: int = 280

    @property
    def max_tokens(self) -> int:
        return self.max_soft_tokens

    def resized(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patches = self.max_soft_tokens * self.merge**2
        return get_aspect_ratio_preserving_size(height, width, self.patch_pixels, patches, self.merge)


class _Tower(Struct):
    patch_size: _Side = 16
    spatial_merge_size: _Side = 2
    pooling_kernel_size: _Side = 3


class _Config(Struct):
    """The defaults are transformers'."""

    vision_config: _Tower
    image_token_id: int | None = None
    vision_start_token_id: int = 248053
    vision_end_token_id: int = 248054
    boi_token_id: int = 255999
    eoi_token_id: int = 258882


def read_processing(folder: Path, config: EngineConfig) -> Processing | None:
    """From the model's settings files and the flags. None for a model that is served without images."""
    fields = overridden(read_settings(folder, "config.json"), config.hf_overrides)
    family = str(fields.get("model_type"))
    if config.language_model_only or not fields.get("vision_config") or not family.startswith(("qwen3_5", "gemma4")):
        return None
    model = _converted(fields, _Config, folder / "config.json")
    tower = model.vision_config
    processing: Processing
    if family.startswith("gemma4"):
        ids = (model.boi_token_id, 258880 if model.image_token_id is None else model.image_token_id, model.eoi_token_id)
        processing = GemmaProcessing(token_ids=ids, patch_pixels=tower.patch_size, merge=tower.pooling_kernel_size)
    else:
        image_id = 248056 if model.image_token_id is None else model.image_token_id
        ids = (model.vision_start_token_id, image_id, model.vision_end_token_id)
        processing = QwenProcessing(token_ids=ids, patch_pixels=tower.patch_size, merge=tower.spatial_merge_size)
    name = "processor_config.json"
    if (published := read_settings(folder, name).get("image_processor")) is None:
        published = read_settings(folder, name := "preprocessor_config.json")
    processing = processing.changed(_converted(published, ProcessorKwargs, folder / name))
    return processing.changed(_converted(config.mm_processor_kwargs, ProcessorKwargs, "--mm-processor-kwargs"))


def largest_image_tokens(folder: Path, config: EngineConfig) -> int | None:
    """What the engine must have room for. Requests that are trusted may ask for as much as the family is made for."""
    if (processing := read_processing(folder, config)) is None:
        return None
    widest = processing.changed(ProcessorKwargs(max_soft_tokens=1120, max_pixels=1 << 24))
    return max(processing.max_tokens, widest.max_tokens if config.trust_request_mm_kwargs else 0)


def unused_kwargs(kwargs: Mapping[str, Any]) -> list[str]:
    nested = (
        [f"images_kwargs.{name}" for name in unused_kwargs(inner)] if (inner := kwargs.get("images_kwargs")) else []
    )
    return sorted(kwargs.keys() - ProcessorKwargs.__struct_fields__) + nested


def _converted(fields: object, kind: Any, source: Path | str) -> Any:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        remedy = "Correct it, or serve text alone with --language-model-only"
        raise StartupError(f"{source} is not valid: {error}. {remedy}") from error


def _colours(value: float | Colours) -> Colours:
    return value if isinstance(value, tuple) else (value, value, value)
