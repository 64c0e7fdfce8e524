"""A real `inferd serve` whose engine is the paced one."""

import json
import re
from pathlib import Path

from tests.support.serving.server import Server

_LAUNCH = """
import importlib, json, os, resource
if files := int(os.environ["PACED_OPEN_FILES"]):
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
for name, value in json.loads(os.environ["PACED_CONSTANTS"]).items():
    module, _, constant = name.rpartition(".")
    getattr(importlib.import_module(module), constant)
    setattr(importlib.import_module(module), constant, value)
from inferd.cli import main
main()
"""


class PacedServer(Server):
    """`constants` replaces module constants in the server, by their dotted names. `open_files` is a hard limit."""

    program = ("-c", _LAUNCH)

    def __init__(self, model, *flags, vocab_size, step_s, open_files=0, constants=None):
        constants = {"inferd.engine.client.ENGINE_MODULE": "tests.support.abuse.paced_engine"} | (constants or {})
        settings = {"STEP_S": step_s, "VOCAB_SIZE": vocab_size, "OPEN_FILES": open_files, "CONSTANTS": constants}
        env = {f"PACED_{name}": json.dumps(value) for name, value in settings.items()}
        super().__init__(model, "--max-num-seqs", 256, "--max-model-len", 1 << 17, *flags, env=env)


class PeakMemory:
    """How far a process's resident memory has been above what it was when this was made."""

    def __init__(self, pid):
        self._folder = Path(f"/proc/{pid}")
        (self._folder / "clear_refs").write_text("5")
        self.start_mib = self._mib("VmRSS")

    @property
    def peak_mib(self):
        return self._mib("VmHWM")

    @property
    def growth_mib(self):
        return self.peak_mib - self.start_mib

    def _mib(self, field):
        return int(re.search(rf"{field}:\s*(\d+)", (self._folder / "status").read_text())[1]) / 1024
