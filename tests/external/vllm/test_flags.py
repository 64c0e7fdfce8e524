"""inferd's table of flags against the parser of the real `vllm serve`."""

import json
import shlex

from inferd.flags.rows import shape_of
from inferd.flags.spellings import Spellings
from inferd.flags.table import ALIASES, TABLE
from tests.support.engines.real_vllm import in_build

LIST_FLAGS = """
import json, pathlib, sys
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
actions = make_arg_parser(FlexibleArgumentParser())._option_string_actions
pathlib.Path(sys.argv[1]).write_text(json.dumps({name: [each.dest, each.nargs] for name, each in actions.items()}))
"""


def test_every_spelling_of_every_flag_has_a_row_that_takes_as_many_values(tmp_path):
    log = tmp_path / "vllm.log"
    assert in_build(shlex.join(["python", "-c", LIST_FLAGS, str(tmp_path / "flags.json")]), log).wait() == 0, (
        log.read_text()
    )
    flags = json.loads((tmp_path / "flags.json").read_text())
    del flags["-h"], flags["--help"]
    spellings, rows = Spellings(TABLE, ALIASES), {}
    assert len(flags) > 400
    for name, (destination, values) in flags.items():
        row = spellings.find(name).row
        assert shape_of(row) == {0: "switch", "+": "values", "*": "values"}.get(values, "value"), name
        assert rows.setdefault(destination, row) is row, name
