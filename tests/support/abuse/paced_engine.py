"""Stands in for `inferd.engine`, with steps that take a fixed time whatever the batch, as a GPU's nearly do.

It says the token with a `logit_bias` over and over, or else the prompt's last. It asks for the pixels of images that it
has not seen.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import msgspec
import zmq

from inferd.config import EngineConfig
from inferd.engine import messages
from inferd.engine.lifeline import BEAT, end_with_parent, link_address
from inferd.images.processing import read_processing


def run(config, link, step_s, vocab_size):
    def send(message):
        link.send(msgspec.msgpack.encode(message))

    def send_stats():
        running, units = min(len(requests), config.max_num_seqs), {"attention": 0}
        counts = {field.name: 0 for field in msgspec.structs.fields(messages.Stats)}
        counts |= {"running": running, "waiting": len(requests) - running, "kvd_attached": False}
        tables = {"units_total": units, "units_in_use": units, "cached_tokens": {}, "lookup_stops": {}}
        send(messages.Stats(**counts | tables))

    requests, given, due_s = {}, {}, 0.0
    send_stats()
    limits = {"max_model_len": config.max_model_len, "max_num_seqs": config.max_num_seqs}
    seen = set()
    if processing := read_processing(Path(config.model), config):
        sizes = {"token_side_pixels": processing.token_side_pixels, "max_tokens": processing.max_tokens}
        limits["images"] = messages.ImageSupport(token_id=processing.token_ids[1], **sizes)

    def ask_for_pixels(request):
        """A request has no count of tokens given, and so does not run, until it has all its images."""
        unseen = next((index for index, image in enumerate(request.images) if image.digest not in seen), None)
        if unseen is None:
            given[request.id] = 0
        else:
            send(messages.WantPixels(request.id, unseen))

    send(messages.EngineInfo(**limits, vocab_size=vocab_size, device="cpu"))
    while True:
        due_s = max(due_s + step_s, time.monotonic())
        time.sleep(max(0.0, due_s - time.monotonic()))
        while link.poll(0 if requests else 200):
            match message := messages.decode_to_engine(link.recv()):
                case messages.Request():
                    requests[message.id] = message
                    ask_for_pixels(message)
                case messages.GivePixels() if message.id in requests:
                    seen.add(requests[message.id].images[message.image].digest)
                    ask_for_pixels(requests[message.id])
                case messages.Stop():
                    requests.pop(message.id, None)
                case messages.Shutdown():
                    return
        outputs = []
        for request in list(itertools.islice((r for r in requests.values() if r.id in given), config.max_num_seqs)):
            given[request.id] += 1
            outputs.append(next_output(request, given[request.id]))
            if outputs[-1].finish:
                del requests[request.id]
        send_stats()
        send(messages.Outputs(outputs))
        os.write(0, BEAT)


def next_output(request, count):
    token = next(iter(request.sampling.logit_bias), request.prompt[-1])
    output = messages.Output(request.id, [token], "length" if count == request.max_tokens else None)
    if (top := request.logprobs) is not None:
        output.logprobs = [messages.Logprobs(-0.123456789, list(range(40, 40 + top)), [-1.23456789] * top)]
    return output


if __name__ == "__main__":
    end_with_parent(lambda: None)
    with link_address(sys.argv[2]) as address:
        link = zmq.Context().socket(zmq.PAIR)
        link.hwm = 0
        link.connect(address)
        config = msgspec.json.decode(sys.argv[1], type=EngineConfig)
        run(config, link, float(os.environ["PACED_STEP_S"]), int(os.environ["PACED_VOCAB_SIZE"]))
    os._exit(0)
