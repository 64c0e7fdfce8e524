"""Subscribes to KV events and keeps an index of them by llm-d's rules, which drop a block whose parent is unknown."""

import msgspec
import zmq

TOPIC = "kv@pod@tiny"


class Index:
    """A prefix is named by its salt, its images and its tokens, so that it does not rest on the engine's hashes."""

    def __init__(self):
        self.places = {}
        self._prefix_of_hash = {}

    def apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.places.clear()
            self._prefix_of_hash.clear()
            return
        place = event["group_idx"], event["medium"]
        if event["type"] == "BlockRemoved":
            for block_hash in event["block_hashes"]:
                places = self.places[prefix := self._prefix_of_hash[block_hash]]
                places.remove(place)
                if not places:
                    del self.places[prefix], self._prefix_of_hash[block_hash]
            return
        size, parent = event["block_size"], event["parent_block_hash"]
        assert len(event["token_ids"]) == size * len(event["block_hashes"])
        extra_keys = event.get("extra_keys", [None] * len(event["block_hashes"]))
        salt = next((key for key in extra_keys[0] or () if isinstance(key, str)), "")
        prefix = (salt,) if parent is None else self._prefix_of_hash[parent]
        for at, block_hash in enumerate(event["block_hashes"]):
            images = [tuple(key) for key in extra_keys[at] or () if isinstance(key, list)]
            tokens = event["token_ids"][at * size : (at + 1) * size]
            prefix = self._prefix_of_hash[block_hash] = (*prefix, *images, *tokens)
            assert place not in self.places.setdefault(prefix, set()), "llm-d counts stores, so none may repeat"
            self.places[prefix].add(place)

    def medium(self, group, tokens, salt=""):
        """The fastest that has the block with which these tokens end."""
        places = self.places.get((salt, *tokens), ())
        return next((medium for medium in ("GPU", "CPU", "STORAGE") if (group, medium) in places), None)


class Router:
    def __init__(self, endpoint, binds=False):
        self.index, self.payloads, self.numbers = Index(), [], []
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.linger = 0
        self._socket.subscribe("kv@")
        (self._socket.bind if binds else self._socket.connect)(endpoint)
        self._has_begun = False

    def read(self):
        while self._socket.poll(0):
            topic, number, payload = self._socket.recv_multipart()
            assert topic.decode() == TOPIC and len(number) == 8
            self.numbers.append(int.from_bytes(number))
            # A subscriber's first batches, also after a restart, may come before the one that begins anew for it.
            self._has_begun &= self.numbers[-2:-1] == [self.numbers[-1] - 1]
            self.payloads.append(payload)
            for event in msgspec.msgpack.decode(payload)[1]:
                self._has_begun |= event["type"] == "AllBlocksCleared"
                if self._has_begun:
                    self.index.apply(event)
        return self.index

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._socket.close()


def replay(endpoint, first_number):
    """The numbers and the payloads of the batches from this one on."""
    with zmq.Context.instance().socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 60_000
        dealer.connect(endpoint)
        dealer.send_multipart([b"", first_number.to_bytes(8)])
        batches = []
        while (frames := dealer.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
            assert frames[:2] == [b"", TOPIC.encode()]
            batches.append((int.from_bytes(frames[2]), frames[3]))
        return batches
