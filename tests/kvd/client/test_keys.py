import numpy as np
import pytest

from kvd.client import chain_keys, root_key


def test_keys_are_the_same_in_every_process_and_release():
    root = root_key(weights=b"\1\2", dtype="bfloat16", layout=1)
    assert root.hex() == "ad2956ac87b3a97990dd7f34a3cb7a02"
    assert chain_keys(root, range(130)).hex() == "5668161aa2db248d475a0af68dfa49c9e387df5bf4dba7df44458f20766fe8dd"


def test_each_name_type_and_value_counts_but_not_their_order():
    fields = [{}, {"a": ""}, {"a": "1"}, {"a": b"1"}, {"a": 1}, {"b": 1}, {"a": "b", "c": ""}, {"a": "", "bc": ""}]
    fields += [{"a": "\ud800"}, {"a": -1}, {"a": 2**80}]
    assert len({root_key(**each) for each in fields}) == len(fields)
    assert root_key(a=1, b=2) == root_key(b=2, a=1)


def test_a_key_depends_on_all_tokens_before_it_and_a_chain_can_be_extended():
    root, tokens = root_key(), list(range(200))
    chain = chain_keys(root, tokens)
    assert len(chain) == 3 * 16
    assert chain == chain[:16] + chain_keys(chain[:16], np.array(tokens[64:]))
    tokens[64] += 1
    changed = chain_keys(root, tokens)
    assert [changed[at : at + 16] == chain[at : at + 16] for at in (0, 16, 32)] == [True, False, False]


def test_bad_input_is_refused():
    for arguments in [(b"short", [1]), (root_key(), [-1]), (root_key(), [2**32]), (root_key(), [1], 0)]:
        with pytest.raises(ValueError):
            chain_keys(*arguments)
    with pytest.raises(TypeError, match="salt is a NoneType"):
        root_key(salt=None)
