"""The daemon's settings. Flags override the environment (`KVD_*`), which overrides the TOML file."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvd.errors import KvdError
from kvd.sizes import parse_size
from kvd.tenants import tenant_id

DEFAULT_DIRECTORY = Path("/dev/shm/kvd")
MAX_CONFIG_BYTES = 1 << 16
_AGE_UNITS_S = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_LEAST_AGE_S, _GREATEST_AGE_S = 2, 3650 * 86400


@dataclass(frozen=True)
class Disk:
    """A folder on one drive, and the most that kvd may keep in it."""

    path: Path
    size_bytes: int


@dataclass(frozen=True)
class Presets:
    """The pins and quotas of the settings file. A name is a namespace's or a model's, and a tenant is an id."""

    pins: frozenset[str] = frozenset()
    quotas: Mapping[str, int] = field(default_factory=dict)
    tenant_quotas: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    """Everything that `kvd.daemon.serve` needs."""

    directory: Path = DEFAULT_DIRECTORY
    ram_bytes: int | None = None
    """None keeps the size of a pool that is already there, or else fits the machine."""
    numa: str = "auto"
    """A list of nodes in the kernel's syntax, or "auto" or "off"."""
    hugetlbfs: Path | None = None
    lock_memory: bool = True
    disks: tuple[Disk, ...] = ()
    compression: str = "none"
    """Of the disk tier: "none" or "zstd"."""
    remote: str | None = field(default=None, repr=False)  # The URL may hold a password.
    remote_compression: str = "zstd"
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None
    estimate: bool = True
    lease_timeout_s: float = 60.0
    disk_timeout_s: float = 10.0
    remote_timeout_s: float = 2.0
    max_age_s: int | None = None
    presets: Presets = field(default_factory=Presets)


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("expected some text")
    return value


def _path(value: object) -> Path:
    return Path(os.path.expanduser(_text(value))).absolute()


def _size(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError('expected a size such as "500G"')
    size_bytes = parse_size(str(value))
    if size_bytes < 1 << 20:
        raise ValueError(f'{size_bytes} bytes is less than 1 MiB; give a unit, as in "500G"')
    return size_bytes


def _several(read: Callable[[object], Any]) -> Callable[[object], list[Any]]:
    return lambda value: [read(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _compression(value: object) -> str:
    name = _text(value).strip().lower()
    if name not in ("none", "off", "zstd"):
        raise ValueError(f"expected none or zstd, not {name[:40]!r}")
    return "zstd" if name == "zstd" else "none"


def _numa(value: object) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).lower().replace(" ", "")
    if not re.fullmatch(r"auto|off|([0-9]{1,4}(-[0-9]{1,4})?(,(?!$)|$))+", text):
        raise ValueError(f"expected auto, off or a list of nodes such as 0,2-3, not {text[:40]!r}")
    return text


def _switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"expected true or false, not {text[:40]!r}")
    return text in ("true", "yes", "on", "1")


def _seconds(most: int) -> Callable[[object], float]:
    def read(value: object) -> float:
        match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(ms|s|)", str(value).strip())
        seconds = float(match[1]) / (1000 if match[2] == "ms" else 1) if match else 0
        if not 0 < seconds <= most:
            raise ValueError(f"expected a time such as 2s or 500ms, at most {most}s, not {str(value)[:40]!r}")
        return seconds

    return read


def _age(value: object) -> int | None:
    text = str(value).strip().lower()
    if text in ("none", "off"):
        return None
    match = re.fullmatch(r"([0-9]{0,12}\.?[0-9]{1,12})\s?([a-z]+?)s?", text)
    units_s = [unit_s for name, unit_s in _AGE_UNITS_S.items() if match and name.startswith(match[2])]
    if not match or not units_s or text.endswith("ms"):
        raise ValueError(f"expected a time with its unit, such as 90s, 30m, 12h or 7d, or none; not {text[:40]!r}")
    if not _LEAST_AGE_S <= (age_s := int(float(match[1]) * units_s[0])) <= _GREATEST_AGE_S:
        raise ValueError(f"expected a time from 2s to 3650d, or none; not {text[:40]!r}")
    return age_s


def _quotas(value: object) -> dict[str, int]:
    if not isinstance(value, dict):
        raise ValueError('expected a table with lines such as "NAME" = "10G"')
    for name, size in value.items():
        if isinstance(size, dict):
            raise ValueError(f"a name with a dot, as after {name[:40]!r}, needs quotes")
        if name.replace("_", "-") in _FILE_READERS:
            raise ValueError(f"{name} is a setting, and must stand above the first table")
    return {_text(name): parse_quota(str(size)) for name, size in value.items()}


def parse_quota(text: str) -> int:
    """Taken at its word, a size whose unit was forgotten would empty a namespace."""
    if 0 < (size_bytes := parse_size(text)) < 4096:
        raise ValueError(f"{size_bytes} bytes hold no object; give a unit, as in {size_bytes}G")
    return size_bytes


def _port(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", str(value).strip()) or not 0 < int(str(value)) < 65536:
        raise ValueError(f"expected a port from 1 to 65535, not {str(value)[:40]!r}")
    return int(str(value))


# A setting's name -> its field and its reader. The name is also the flag and, in capitals, the variable.
_READERS: dict[str, tuple[str, Callable[[object], Any]]] = {
    "dir": ("directory", _path),
    "ram": ("ram_bytes", _size),
    "numa": ("numa", _numa),
    "hugetlbfs": ("hugetlbfs", _path),
    "lock-memory": ("lock_memory", _switch),
    "disk": ("disk_paths", _several(_path)),
    "disk-size": ("disk_sizes", _several(_size)),
    "compression": ("compression", _compression),
    "remote": ("remote", _text),
    "remote-compression": ("remote_compression", _compression),
    "metrics-host": ("metrics_host", _text),
    "metrics-port": ("metrics_port", _port),
    "estimate": ("estimate", _switch),
    "lease-timeout": ("lease_timeout_s", _seconds(3600)),
    # Well under the minute after which a client gives up on a request.
    "disk-timeout": ("disk_timeout_s", _seconds(20)),
    "remote-timeout": ("remote_timeout_s", _seconds(20)),
    "max-age": ("max_age_s", _age),
}
# These are only in the file, and make up `Presets`.
_PRESET_READERS: dict[str, tuple[str, Callable[[object], Any]]] = {
    "pin": ("pins", lambda value: frozenset(_several(_text)(value))),
    "quota": ("quotas", _quotas),
    "tenant-quota": ("tenant_quotas", lambda value: {tenant_id(name): size for name, size in _quotas(value).items()}),
}
_FILE_READERS = _READERS | _PRESET_READERS
_ONE_FOR_EACH_DISK = ("disk", "disk-size")  # Their variables hold lists, separated like PATH.
_VARIABLES = {"KVD_" + name.upper().replace("-", "_"): name for name in _READERS}


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that `word` is most likely a misspelling of."""
    return difflib.get_close_matches(word[:100], list(choices), n=1, cutoff=0)[0]


def _read(name: str, value: object, origin: str) -> tuple[str, Any]:
    target, reader = _FILE_READERS[name]
    try:
        return target, reader(value)
    except ValueError as error:
        raise KvdError(f"{origin}: {error}") from None


def _parse_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise KvdError(f"{path} is larger than the limit of {MAX_CONFIG_BYTES} bytes for a settings file")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise KvdError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise KvdError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise KvdError(f"{path} is nested too deeply; settings are plain `key = value` lines") from None
    except ValueError as error:
        raise KvdError(f'{path} is not valid TOML: {error}. Lines need quotes and plain spaces: ram = "64G"') from None


def _from_file(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in _parse_file(path).items():
        name = key.replace("_", "-")
        if isinstance(value, dict) and not difflib.get_close_matches(name.lower(), _PRESET_READERS):
            raise KvdError(f"{path}: unexpected table {key[:40]!r}; settings are plain `key = value` lines")
        if name not in _FILE_READERS:
            meant = nearest(name.lower(), _FILE_READERS)
            raise KvdError(f"{path}: unknown setting {key[:40]!r}; did you mean {meant!r}?")
        target, setting = _read(name, value, f"{path}: {key}")
        if target in values:
            raise KvdError(f"{path}: {name} is set twice")
        values[target] = setting
    return values


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    values = []
    for variable, text in environment.items():
        if variable in _VARIABLES and text:
            name = _VARIABLES[variable]
            values.append(_read(name, text.split(":") if name in _ONE_FOR_EACH_DISK else text, variable))
    return dict(values)


def environment_warnings(environment: Mapping[str, str]) -> list[str]:
    """A line for each `KVD_*` variable that is no setting. These are no errors: Kubernetes makes some itself."""
    known = [*_VARIABLES, "KVD_CONFIG"]
    unknown = [name for name in environment if name.startswith("KVD_") and name not in known]
    return [f"ignoring {name[:60]!r}; did you mean {nearest(name, known)}?" for name in unknown]


def _pair_disks(paths: list[Path], sizes: list[int]) -> tuple[Disk, ...]:
    if bool(paths) != bool(sizes) or len(sizes) not in (1, len(paths)):
        raise KvdError(
            f"got {len(paths)} --disk and {len(sizes)} --disk-size; give one size for each disk, or one that each takes"
        )
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise KvdError("the same folder is given twice as --disk")
    return tuple(Disk(path, sizes[index % len(sizes)]) for index, path in enumerate(paths))


def load_settings(flags: Mapping[str, object], config: Path | None, environment: Mapping[str, str]) -> Settings:
    """Merge the three sources. `flags` is keyed like the file, and holds None or () for flags that were not given."""
    values = _from_file(config) if config else {}
    values.update(_from_environment(environment))
    given = {name.replace("_", "-"): value for name, value in flags.items() if value not in (None, ())}
    values.update(_read(name, value, f"--{name}") for name, value in given.items())
    disks = _pair_disks(values.pop("disk_paths", []), values.pop("disk_sizes", []))
    presets = Presets(**{target: values.pop(target) for target, _ in _PRESET_READERS.values() if target in values})
    return Settings(disks=disks, presets=presets, **values)
