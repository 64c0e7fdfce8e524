"""The engine's process: takes the server's messages between steps, and sends outputs back."""

import gc
import os
import time
from typing import NoReturn

import msgspec
import zmq

from inferd.config import EngineConfig
from inferd.engine.engine import POLL_S, Engine
from inferd.engine.execution.warm_up import report_late_compiles
from inferd.engine.kv_events.announcer import Announcer
from inferd.engine.kv_events.wire import Sockets
from inferd.engine.lifeline import fail, set_up_process
from inferd.engine.messages import (
    Answer,
    GivePixels,
    Outputs,
    Request,
    ResetPrefixCache,
    Shutdown,
    Stop,
    decode_to_engine,
)
from inferd.engine.pulse import BEAT_S, Pulse
from inferd.errors import StartupError

_INTAKE_S = 0.01
"""So long may new requests hold up the next step."""
_STATS_S = 0.02
_KVD_WAIT_MS = 2
"""Polling all the time would take a core and the GIL from the very load that the engine waits for."""
_IDLE_WAIT_MS = int(BEAT_S * 1000) // 4


def serve(config: EngineConfig, link: zmq.Socket) -> NoReturn:
    set_up_process(quiet=False)
    try:
        sockets = Sockets(config.kv_events) if config.kv_events else None  # A bad address is told before the load.
        engine = Engine(config)
        offload = engine.worker.offload
        announcer = Announcer(sockets, engine.scheduler, offload.client if offload else None) if sockets else None
        if engine.info.device == "cuda":
            report_late_compiles()
        gc.freeze()  # A full collection over the libraries' objects would stall a step for tens of milliseconds.
        link.send(msgspec.msgpack.encode(engine.stats()))
        link.send(msgspec.msgpack.encode(engine.info))
        _run(engine, link)
        if announcer:
            engine.reset_prefix_cache()  # This waits for the last stores, whose tokens the announcer then stores.
            announcer.close()
        engine.close()
    except StartupError as error:
        fail(str(error))
    except Exception as error:
        fail(f"the engine failed: {type(error).__name__}: {error}", unexpected=True)
    os._exit(0)


def _run(engine: Engine, link: zmq.Socket) -> None:
    encoder = msgspec.msgpack.Encoder()
    pulse, stats_due_s = Pulse(engine), 0.0
    pulse.start()
    news = zmq.Poller()
    for source in (link, *engine.bells):
        news.register(source, zmq.POLLIN)
    engine.on_forgot = lambda forgot: link.send(encoder.encode(forgot))
    engine.on_want_pixels = lambda wanted: link.send(encoder.encode(wanted))

    def send_stats() -> None:
        nonlocal stats_due_s
        stats_due_s = time.monotonic() + _STATS_S
        link.send(encoder.encode(engine.stats()))

    while True:
        intake_ends_s = None
        while link.poll(_IDLE_WAIT_MS if engine.is_idle and intake_ends_s is None else 0):
            intake_ends_s = intake_ends_s or time.monotonic() + _INTAKE_S
            match message := decode_to_engine(link.recv()):
                case Request():
                    engine.add(message)
                case GivePixels():
                    engine.give_pixels(message)
                case Stop(request_id, kept_tokens):
                    engine.stop(request_id, kept_tokens)
                case ResetPrefixCache(call):
                    engine.reset_prefix_cache()
                    link.send(encoder.encode(Answer(call)))
                case Shutdown():
                    return
            if time.monotonic() > intake_ends_s:
                break
        outputs = engine.collect()
        # Whoever has seen a reply's end finds the reply in the metrics.
        if engine.is_idle or any(output.finish for output in outputs):
            send_stats()
        if outputs:
            link.send(encoder.encode(Outputs(outputs)))
        launched = engine.launch()
        if time.monotonic() > stats_due_s:
            send_stats()
        pulse.note_round(launched or bool(outputs))
        if engine.awaits_only_kvd:
            news.poll(_KVD_WAIT_MS)
        elif not launched:
            time.sleep(POLL_S)
