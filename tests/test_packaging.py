"""A built wheel has everything that the programs need."""

import os
import subprocess
import sys
import zipfile

from tests.support import tiny
from tests.support.server import Server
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
