"""`quant_method: auto-round`: Intel's AutoRound, which packs as GPTQ or AWQ does and may set each module apart."""

from typing import Any

import msgspec

from inferd.errors import StartupError
from inferd.weights.formats.base import WeightFormat
from inferd.weights.formats.integers import AwqIntegers, GptqIntegers
from inferd.weights.names import part_of, spellings
from inferd.weights.schemes.scheme import Scheme, fingerprint
from inferd.weights.schemes.settings import GroupSize, matcher, parse, require

# Whether each of the packings that are laid out as GPTQ stores its zero points less one.
_STORES_LESS_ONE = {"auto_round:auto_gptq": True, "auto_round:gptqmodel": False, "auto_round": False}
_AWQ_PACKING = "auto_round:auto_awq"


class _Module(msgspec.Struct):
    bits: int
    group_size: GroupSize = 128
    sym: bool = True
    data_type: str = "int"
    act_bits: int | None = None


class _Settings(msgspec.Struct):
    packing_format: str | None = None
    block_name_to_quantize: str | list[str] | None = None
    extra_config: dict[str, dict[str, Any]] | None = None
    rotation_config: Any = None
    spinquant_config: Any = None
    hadamard_config: Any = None


def scheme(config: dict[str, Any]) -> Scheme:
    settings = parse(config, _Settings)
    require(settings, "packing_format", (None, _AWQ_PACKING, *_STORES_LESS_ONE), "AutoRound in this packing")
    for field in ("rotation_config", "spinquant_config", "hadamard_config"):
        require(settings, field, (None, {}), "AutoRound with rotated weights")
    usual = _format(config, settings.packing_format, "its modules")
    # A key is a module's name, its end, or a pattern that is searched for in it.
    named = {
        key: _format(
            config | {name: value for name, value in own.items() if value is not None},
            settings.packing_format,
            repr(key),
        )
        for key, own in (settings.extra_config or {}).items()
        if part_of(key) != "other"
    }
    patterns = [(matcher([f".*(?:{key})"]), form) for key, form in named.items() if set(key) & set(r"*+?^$()[]{}|\\")]
    blocks = settings.block_name_to_quantize or ""
    prefixes = tuple(block.strip() for block in (blocks.split(",") if isinstance(blocks, str) else blocks))

    def declared(name: str) -> WeightFormat | None:
        parts = name.split(".")
        for key in (*spellings(name), *(".".join(parts[start:]) for start in range(1, len(parts)))):
            if key in named:
                return named[key]
        in_blocks = any(spelling.startswith(prefixes) for spelling in spellings(name))
        return next((form for matches, form in patterns if matches(name)), usual if in_blocks else None)

    only_format = usual if set(named.values()) <= {usual, None} else None
    return Scheme(f"AutoRound {fingerprint(config)}", declared, only_format, packs_head=bool(named.get("lm_head")))


def _format(config: dict[str, Any], packing: str | None, modules: str) -> WeightFormat | None:
    module = parse(config, _Module)
    if module.bits >= 16:
        return None
    require(module, "bits", (4, 8), f"{module.bits}-bit AutoRound, for {modules:.200},")
    require(module, "data_type", ("int", "int_sym", "int_asym"), "AutoRound with other numbers than integers")
    require(module, "act_bits", (None, 16, 32), "AutoRound with quantised activations")
    if packing == _AWQ_PACKING:
        return AwqIntegers(module.bits, module.group_size, module.sym)
    if packing is None and not module.sym:
        raise StartupError(
            "asymmetric AutoRound needs a packing_format in config.json, to say how it stores zero points"
        )
    return GptqIntegers(module.bits, module.group_size, module.sym, _STORES_LESS_ONE[packing or "auto_round:auto_gptq"])
