"""The library through which an engine keeps its KV cache in kvd. docs/client.md is its manual."""

from kvd.client.client import Client
from kvd.client.groups import Group
from kvd.client.keys import chain_keys, root_key
from kvd.client.loads import Transfer
from kvd.client.match import Match
from kvd.client.private import PrivateDaemon
from kvd.client.stores import Item
from kvd.errors import KvdError
from kvd.protocol import KEY_BYTES, TIER_NAMES

__all__ = [
    "KEY_BYTES",
    "TIER_NAMES",
    "Client",
    "Group",
    "Item",
    "KvdError",
    "Match",
    "PrivateDaemon",
    "Transfer",
    "chain_keys",
    "root_key",
]
