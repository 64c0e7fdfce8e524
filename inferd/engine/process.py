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
from inferd.engine.lifeline import fail, set_up_process
from inferd.engine.messages import (
    Answer,
    GetStats,
    Outputs,
    Request,
    ResetPrefixCache,
    Shutdown,
    Stop,
    decode_to_engine,
)
from inferd.errors import StartupError


def serve(config: EngineConfig, link: zmq.Socket) -> NoReturn:
    set_up_process(quiet=False)
    try:
        engine = Engine(config)
        if engine.info.device == "cuda":
            report_late_compiles()
        gc.freeze()  # A full collection over the libraries' objects would stall a step for tens of milliseconds.
        link.send(msgspec.msgpack.encode(engine.info))
        _run(engine, link)
        engine.close()
    except StartupError as error:
        fail(str(error))
    except Exception as error:
        fail(f"the engine failed: {type(error).__name__}: {error}", unexpected=True)
    os._exit(0)


def _run(engine: Engine, link: zmq.Socket) -> None:
    encoder = msgspec.msgpack.Encoder()
    while True:
        while link.poll(None if engine.is_idle else 0):
            match message := decode_to_engine(link.recv()):
                case Request():
                    engine.add(message)
                case Stop(request_id, kept_tokens):
                    engine.stop(request_id, kept_tokens)
                case ResetPrefixCache(call) | GetStats(call):
                    if isinstance(message, ResetPrefixCache):
                        engine.reset_prefix_cache()
                    link.send(encoder.encode(Answer(call, engine.stats())))
                case Shutdown():
                    return
        if outputs := engine.collect():
            link.send(encoder.encode(Outputs(outputs)))
        if not engine.launch():
            time.sleep(POLL_S)
