"""Each way to install, with the real pip and package index. `make test-install` runs these."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile

import pytest

from tests.support.serving.server import wait_for
from tests.support.shared import ROOT

ALONE = "packaging/kvd"
MAX_ALONE_BYTES = 350 * 10**6
# Builds of kernels and renderers that SGLang pins and that not every index has. None of them is a dependency of ours.
SGLANG_OWN = (
    "sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe sgl-fa3 sgl-flash-mla sglang-kernel tml-renderers nccl-extensions"
)


def run(*command, **options):
    """Outside the checkout, and without a path to it."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment, cwd="/", **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    """A virtual environment that is empty, even of pip."""

    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder, self.bin = folder, folder / "bin"
        (self.site,) = folder.glob("lib/*/site-packages")

    def pip(self, *arguments):
        return run(sys.executable, "-m", "pip", "--python", self.bin / "python", *arguments)

    def programs(self):
        return {name for name in ("kvd", "inferd") if (self.bin / name).exists()}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository, so that a change is tested before it is committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
        run("git", "-C", folder, *step.split())
    return folder


@pytest.fixture(scope="module")
def sources(repository, tmp_path_factory):
    """What to give pip, by the build and the route."""
    folder = tmp_path_factory.mktemp("wheels")
    for project in (repository, repository / ALONE):
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, project)
    (alone,) = folder.glob("*+kvd-*.whl")
    (both,) = set(folder.glob("*.whl")) - {alone}
    url = f"git+{repository.as_uri()}"
    return {"both": {"wheel": both, "git": url}, "alone": {"wheel": alone, "git": f"{url}#subdirectory={ALONE}"}}


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_kvd_alone_is_small_and_serves_a_hit(sources, route, tmp_path):
    environment = Environment(tmp_path / "venv")
    environment.pip("install", "--constraint", ROOT / "constraints.txt", sources["alone"][route])
    installed = {package["name"].lower() for package in json.loads(environment.pip("list", "--format=json"))}
    assert not installed & {"torch", "transformers", "kvd"} and environment.programs() == {"kvd"}
    size_bytes = int(run("du", "--summarize", "--block-size=1", environment.folder).split()[0])
    print(f"kvd alone takes {size_bytes / 1e6:.0f} MB")
    assert size_bytes < MAX_ALONE_BYTES

    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.DOTALL)[1]
    assert "restored 192 of 200 tokens" in run(environment.bin / "python", "-c", example)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        kvd, disk = [environment.bin / "kvd"], ["--disk", tmp_path / "disk", "--disk-size", "64M"]
        daemon = subprocess.Popen([*kvd, "serve", "--dir", directory, "--ram", "64M", *disk], env={}, cwd="/")
        try:
            status = [*kvd, "status", "--dir", directory]
            wait_for(lambda: subprocess.run(status, capture_output=True, env={}, cwd="/").returncode == 0, 240)
        finally:
            daemon.kill()
            daemon.wait()


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_whole_gives_both_programs_and_either_build_replaces_the_other(sources, route, tmp_path):
    environment = Environment(tmp_path / "venv")
    for build, programs in (("both", {"kvd", "inferd"}), ("alone", {"kvd"}), ("both", {"kvd", "inferd"})):
        environment.pip("install", "--no-deps", sources[build][route])
        assert environment.programs() == programs
        assert (environment.site / "inferd/cli.py").exists() == (build == "both")
    # The dependencies are borrowed from the tests' environment, which spares a second torch.
    (environment.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert "Serve MODEL" in run(environment.bin / "inferd", "serve", "--help")
    assert "version" in run(environment.bin / "kvd", "--version")


@pytest.mark.parametrize("engine", ["vllm==0.36.0", "sglang==1.0.1"])
@pytest.mark.parametrize("build", ["both", "alone"])
def test_it_resolves_beside_an_engine(sources, build, engine, tmp_path):
    """uv resolves from the index's metadata, without downloading the gigabytes of CUDA."""
    (tmp_path / "excluded.txt").write_text("\n".join(SGLANG_OWN.split()) if "sglang" in engine else "# Nothing.")
    resolve = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-build", "--excludes", tmp_path / "excluded.txt"]
    pins = run(*resolve, input=f"{engine}\nkvd-inferd[cu13] @ {sources[build]['wheel'].as_uri()}").split()
    assert engine in pins and any(pin.startswith("cupy-cuda13x==") for pin in pins)
    assert not any(pin.startswith("kvd==") for pin in pins)


def test_grammars_work_on_the_llguidance_that_vllm_pins(tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, "llguidance==1.7.6")
    check = "import llguidance, pytest, sys; assert '1.7.6' in llguidance.get_version(); sys.exit(pytest.main())"
    tests = ["tests/inferd/text/test_grammar.py", "tests/inferd/text/test_valid_calls.py"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    subprocess.run([sys.executable, "-c", check, "-q", *tests], env=environment, cwd=ROOT, check=True)
