from pathlib import Path

import pytest
from click.testing import CliRunner

from kvd.cli.run import serve
from kvd.errors import KvdError
from kvd.settings import _READERS, Disk, Presets, Settings, environment_warnings, load_settings
from kvd.sizes import format_size, parse_size
from kvd.tenants import tenant_id


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("500G", 500 << 30),
        ("1.5 TiB", 3 << 39),
        ("512gb", 512 * 10**9),
        (" 64 Gi ", 64 << 30),
        ("64\u00a0GiB", 64 << 30),
        (".5m", 1 << 19),
        ("1_048_576", 1 << 20),
        ("4096 bytes", 4096),
        ("9007199254740993", 2**53 + 1),
        (format_size(3 << 29), 3 << 29),
    ],
)
def test_sizes_read_as_people_type_them(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "G", "-1G", "1,5G", "1e9", "nan", "5 gigs", "50%", "1GG", "9999P", "9" * 5000])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match=r"not a size|larger than"):
        parse_size(text)


def from_file(tmp_path, content, flags=None, environment=None):
    (tmp_path / "kvd.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_settings(flags or {}, tmp_path / "kvd.toml", environment or {})


def test_flags_override_variables_which_override_the_file(tmp_path):
    text = 'dir = "/a"\nram = "1G"\nnuma = [0, 2]\ndisk = "/d"\ndisk_size = "2G"\nlease-timeout = "500ms"\n'
    environment = {"KVD_RAM": "2G", "KVD_DIR": "/b", "KVD_DISK": "/e:/f", "KVD_LOCK_MEMORY": "no", "KVD_NUMA": ""}
    assert from_file(tmp_path, text, {"dir": "/c", "ram": None, "disk_size": ()}, environment) == Settings(
        directory=Path("/c"),
        ram_bytes=2 << 30,
        numa="0,2",
        lock_memory=False,
        disks=(Disk(Path("/e"), 2 << 30), Disk(Path("/f"), 2 << 30)),
        lease_timeout_s=0.5,
    )


# For each setting: its text as a flag or a variable, its value in TOML, and the fields that it must set.
EXAMPLES = {
    "dir": ("/run/a:b", '"/run/a:b"', {"directory": Path("/run/a:b")}),
    "ram": ("1.5G", '"1.5G"', {"ram_bytes": 3 << 29}),
    "numa": ("0,2", "[0, 2]", {"numa": "0,2"}),
    "hugetlbfs": ("/mnt/huge", '"/mnt/huge"', {"hugetlbfs": Path("/mnt/huge")}),
    "lock-memory": ("false", "false", {"lock_memory": False}),
    "disk": ("/a", '["/a"]', {"disks": (Disk(Path("/a"), 1 << 30),)}),
    "disk-size": ("1G", '["1G"]', {"disks": (Disk(Path("/a"), 1 << 30),)}),
    "compression": ("zstd", '"zstd"', {"compression": "zstd"}),
    "remote": ("valkey://127.0.0.1:7000", '"valkey://127.0.0.1:7000"', {"remote": "valkey://127.0.0.1:7000"}),
    "remote-compression": ("none", '"none"', {"remote_compression": "none"}),
    "metrics-host": ("::1", '"::1"', {"metrics_host": "::1"}),
    "metrics-port": ("9470", "9470", {"metrics_port": 9470}),
    "estimate": ("false", "false", {"estimate": False}),
    "lease-timeout": ("90", "90", {"lease_timeout_s": 90}),
    "disk-timeout": ("5s", '"5s"', {"disk_timeout_s": 5}),
    "remote-timeout": ("500ms", "0.5", {"remote_timeout_s": 0.5}),
    "max-age": ("1.5h", '"90 minutes"', {"max_age_s": 5400}),
}
NEEDED_BESIDE = {"disk": ["--disk-size", "1G"], "disk-size": ["--disk", "/a"]}


@pytest.mark.parametrize("source", ["flag", "key", "key_with_underscores", "variable"])
@pytest.mark.parametrize("name", _READERS)
def test_every_setting_reaches_the_daemon_from_every_source(tmp_path, monkeypatch, name, source):
    text, toml, fields = EXAMPLES[name]
    arguments, environment, served = NEEDED_BESIDE.get(name, []).copy(), {}, []
    if source == "flag":
        arguments += [f"--no-{name}"] if text == "false" else [f"--{name}", text]
    elif source == "variable":
        environment["KVD_" + name.upper().replace("-", "_")] = text
    else:
        (tmp_path / "kvd.toml").write_text(f"{name if source == 'key' else name.replace('-', '_')} = {toml}")
        arguments += ["--config", str(tmp_path / "kvd.toml")]
    monkeypatch.setattr("kvd.daemon.serve", served.append)
    monkeypatch.setattr("kvd.cli.run._start_logging", lambda quiet: None)
    result = CliRunner().invoke(serve, arguments, env=environment, catch_exceptions=False)
    assert (result.output, served) == ("", [Settings(**fields)])


def test_the_file_sets_pins_and_quotas_and_keeps_no_tenants_name(tmp_path):
    text = 'pin = "a"\n[quota]\n"Qwen/Qwen3.5-27B" = "1G"\n[tenant_quota]\nacme = "2 MiB"\n'
    presets = Presets(frozenset("a"), {"Qwen/Qwen3.5-27B": 1 << 30}, {tenant_id("acme"): 2 << 20})
    assert from_file(tmp_path, text).presets == presets


def test_each_disk_takes_its_own_size():
    disks = load_settings({"disk": ("/a", "/b"), "disk_size": ("1G", "2T")}, None, {}).disks
    assert disks == (Disk(Path("/a"), 1 << 30), Disk(Path("/b"), 2 << 40))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert from_file(tmp_path, '# größe\r\nram = "1G"\r\n'.encode(encoding)).ram_bytes == 1 << 30


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('disk-sise = "1G"', "unknown setting 'disk-sise'; did you mean 'disk-size'"),
        ('RAM = "1G"', "did you mean 'ram'"),
        ("ram = 64G", "not valid TOML: .*line 1.* need quotes"),
        ("ram = 64", "ram: 64 bytes is less than 1 MiB; give a unit"),
        ("ram = true", "ram: expected a size"),
        ("dir = 5", "dir: expected some text"),
        ('[kvd]\nram = "1G"', "unexpected table 'kvd'"),
        ('disk_size = "1G"\ndisk-size = "2G"', "set twice"),
        ('disk = "/a"', "1 --disk and 0 --disk-size"),
        ('disk = ["/a", "/a/"]\ndisk-size = "1G"', "twice"),
        ('numa = "all"', "expected auto, off or a list"),
        ('compression = "lz4"', "none or zstd"),
        ("metrics-port = 70000", "1 to 65535"),
        ('disk-timeout = "1h"', "at most 20s"),
        ("max-age = 30", "a time with its unit"),
        ('max-age = "500ms"', "a time with its unit"),
        ('max-age = "3 months"', "a time with its unit"),
        ('max-age = "0s"', "from 2s"),
        ('quota = "1G"', "expected a table"),
        ("[quota]\nspace = 64", "give a unit"),
        ('[quota]\nQwen3.5 = "1G"', "needs quotes"),
        ('[quota]\nspace = "1G"\nram = "64G"', "ram is a setting"),
        ('[quotas]\nspace = "1G"', "did you mean 'quota'"),
        pytest.param("ram = " + "[" * 5000, "nested too deeply|not valid TOML", id="nested"),
        pytest.param("#" * 70000, "larger than the limit", id="large"),
        ('ram = "1G"'.encode("utf-16"), "not UTF-8 text; save it as UTF-8"),
        ("# größe".encode("cp1252"), "not UTF-8 text; save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(KvdError, match=message):
        from_file(tmp_path, content)


def test_a_misspelt_variable_names_the_nearest_one():
    warnings = environment_warnings({"KVD_RAM": "1G", "KVD_DISKSIZE": "1G", "HOME": "/"})
    assert warnings == ["ignoring 'KVD_DISKSIZE'; did you mean KVD_DISK_SIZE?"]


def test_a_password_is_not_in_the_settings_text():
    assert "secret" not in repr(load_settings({}, None, {"KVD_REMOTE": "valkey://:secret@127.0.0.1"}))


def test_every_setting_is_a_flag_and_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/kvd.md").read_text()
    assert {option.opts[0][2:] for option in serve.params} == {*_READERS, "config", "quiet"}
    assert [name for name in _READERS if f"| `{name}` |" not in manual] == []
