"""`quant_method: gptq`, as AutoGPTQ and GPTQModel write it."""

from dataclasses import replace
from typing import Any

import msgspec

from inferd.errors import StartupError
from inferd.weights.formats.integers import GptqIntegers
from inferd.weights.schemes.scheme import Scheme, fingerprint
from inferd.weights.schemes.settings import GroupSize, listed, matcher, parse, require


class _Settings(msgspec.Struct):
    bits: int
    group_size: GroupSize = 128
    sym: bool = True
    desc_act: bool = False
    lm_head: bool = False
    checkpoint_format: str = "gptq"
    format: str = "gptq"
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: Any = None
    adapter: Any = None
    dynamic: dict[str, dict[str, Any] | bool | None] | None = None
    modules_to_not_convert: list[str] | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None


def scheme(config: dict[str, Any]) -> Scheme:
    settings = parse(config, _Settings)
    require(settings, "bits", (4, 8), f"{settings.bits}-bit GPTQ")
    require(settings, "desc_act", (False,), "GPTQ with activation order (act-order)")
    for field in ("checkpoint_format", "format"):
        require(settings, field, ("gptq", "gptq_v2"), "GPTQ repacked for another kernel")
    require(settings, "is_marlin_format", (False,), "GPTQ repacked for Marlin")
    require(settings, "pack_dtype", ("int32",), "GPTQ packed into other words than int32")
    require(settings, "rotation", (None,), "GPTQ with rotated weights")
    require(settings, "adapter", (None,), "GPTQ with an adapter")

    # Of the `dynamic` patterns the first that matches decides, and one that starts with "-:" leaves a module dense.
    rules = []
    for pattern, overrides in (settings.dynamic or {}).items():
        for field, value in overrides.items() if isinstance(overrides, dict) else ():
            if field in _Settings.__struct_fields__ and value != getattr(settings, field):
                raise StartupError(f"GPTQ with another {field} for some modules is not supported: see {pattern!r:.200}")
        rules.append((matcher([pattern.removeprefix("-:").removeprefix("+:")]), not pattern.startswith("-:")))
    is_skipped = listed(settings.modules_to_not_convert or [])
    only = tuple(name for names in settings.modules_in_block_to_quantize or [] for name in names)

    def chooses(name: str) -> bool:
        if is_skipped(name) or (only and not name.endswith(only)):
            return False
        return next((quantised for matches, quantised in rules if matches(name)), True)

    choice = [list(settings.dynamic or {}), settings.modules_to_not_convert or [], only]
    stores_less_one = "gptq_v2" not in (settings.checkpoint_format, settings.format)
    form = GptqIntegers(settings.bits, settings.group_size, settings.sym, stores_less_one)
    # Stored cache keys have this name for the usual kind.
    name = f"GptqInt4(group_size={form.group_size})" if form.bits == 4 and form.symmetric else repr(form)
    return replace(Scheme.of(form, chooses), description=f"{name} {fingerprint(choice)}", packs_head=settings.lm_head)
