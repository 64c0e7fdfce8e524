"""A built wheel has everything that the programs need."""

import ast
import itertools
import os
import re
import subprocess
import sys
import tomllib
import zipfile

from packaging.requirements import Requirement

from tests.support import tiny
from tests.support.serving.server import Server
from tests.support.shared import ROOT


def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    packages = {"kvd", "inferd", "shm", "inferd_kernels"}
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == packages
    assert (site / "kvd/client/copying/copy.cu").exists()

    monkeypatch.chdir(tmp_path)
    # The wheel's packages come first, and hide the checkout's whole.
    environment = {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "import inferd; print(inferd.__file__)"]
    assert subprocess.check_output(where, env=os.environ | environment, text=True).startswith(str(site))
    prompt = tiny.prompt(1, 200)
    with Server(tiny.checkpoint("qwen3_5"), "--skip-tokenizer-init", "--device", "cpu", env=environment) as server:
        for tiers in ({}, {"ram": 192}):
            answer = server.complete(prompt, 4)
            assert (answer.tokens, answer.tiers) == (tiny.greedy("qwen3_5", prompt, 4), tiers)
            server.reset_prefix_cache()


def project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]


def test_kvd_alone_is_the_same_release_with_the_same_ranges():
    whole, alone = project("."), project("packaging/kvd")
    assert (alone["name"], alone["version"]) == (whole["name"], whole["version"] + "+kvd")
    assert alone["requires-python"] == whole["requires-python"]
    assert set(alone["dependencies"]) < set(whole["dependencies"])
    for extra, requirements in alone["optional-dependencies"].items():
        assert set(requirements) < set(whole["optional-dependencies"][extra])


def test_kvd_alone_declares_all_that_it_imports():
    """An adapter runs inside its engine, and may also use what that brings."""
    imported = set()
    for path in {*ROOT.glob("kvd/**/*.py"), *ROOT.glob("shm/*.py")} - set(ROOT.glob("kvd/engines/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            imported |= {name.partition(".")[0] for name in names}
    declared = {Requirement(each).name.replace("-", "_") for each in project("packaging/kvd")["dependencies"]}
    imported -= sys.stdlib_module_names | {"kvd", "shm"}
    # numba brings llvmlite, and an extra brings CuPy.
    assert imported == declared - {"pyzmq"} | {"zmq", "llvmlite", "cupy"}


def test_nothing_asks_an_index_for_this_project_by_name():
    """The name kvd there is a stranger's, and anyone could take the others."""
    ours = {"kvd", "inferd", "kvd-inferd"}
    for each in (project("."), project("packaging/kvd")):
        requirements = itertools.chain(each["dependencies"], *each["optional-dependencies"].values())
        assert not ours & {Requirement(requirement).name for requirement in requirements}
    by_name = re.compile(rf"""pip install(?: -\S+)* ['"]?(?:{"|".join(ours)})(?:\[\w+\])?(?![\w\[/-]| ?@)""")
    assert by_name.search("pip install -U 'kvd[cu13]'")
    for pattern in ("README.md", "Makefile", "docs/**/*.md", "kvd/**/*.py", "inferd/**/*.py"):
        for path in ROOT.glob(pattern):
            assert not by_name.search(path.read_text()), path
