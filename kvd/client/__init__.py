"""The library through which an engine keeps its KV cache in kvd. docs/client.md is its manual."""

from kvd.client.client import Client
from kvd.client.columns import Columns, Item
from kvd.client.feed import Feed
from kvd.client.forgetting import Forgetting
from kvd.client.groups import Group
from kvd.client.index import Index
from kvd.client.keys import chain_keys, root_key
from kvd.client.match import Match
from kvd.client.private import PrivateDaemon
from kvd.client.transfers.loads import Transfer
from kvd.client.transfers.stores import Outcome, Storing
from kvd.client.weights import weight_files, weights_digest
from kvd.errors import KvdError
from kvd.protocol import KEY_BYTES, TIER_NAMES, TierSpeed
from kvd.resuming import GroupRule, ResumeRule
from kvd.tenants import NO_TENANT, UNLABELLED, tenant_label

__all__ = [
    "KEY_BYTES",
    "NO_TENANT",
    "TIER_NAMES",
    "UNLABELLED",
    "Client",
    "Columns",
    "Feed",
    "Forgetting",
    "Group",
    "GroupRule",
    "Index",
    "Item",
    "KvdError",
    "Match",
    "Outcome",
    "PrivateDaemon",
    "ResumeRule",
    "Storing",
    "TierSpeed",
    "Transfer",
    "chain_keys",
    "root_key",
    "tenant_label",
    "weight_files",
    "weights_digest",
]
