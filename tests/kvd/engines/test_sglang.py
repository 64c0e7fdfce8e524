"""What can be shown of the SGLang back end without SGLang. tests/external/sglang has the rest."""

import json

import pytest
from click.testing import CliRunner

from kvd.cli import main
from kvd.engines.sglang import check_version
from kvd.errors import KvdError


@pytest.mark.parametrize("version", ["0.5.23", "1.1.0", "1.01"])
def test_another_sglang_is_refused_naming_the_one_that_works(version):
    check_version("1.0.1")
    with pytest.raises(KvdError, match=f"works with SGLang 1.0, and this is {version}"):
        check_version(version)


def test_the_flags_need_no_daemon_and_keep_an_odd_directory_in_one_word(tmp_path):
    directory = tmp_path / "my [kv]*"
    words = CliRunner().invoke(main, ["flags", "sglang", "--dir", str(directory)]).output.split()
    assert not set("*?[") & set("".join(words))
    assert json.loads(words[words.index("--hicache-storage-backend-extra-config") + 1])["kvd_dir"] == str(directory)
