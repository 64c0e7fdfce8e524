"""The HTTP application inside the test's process, in front of an engine that says what it is told to."""

import asyncio
import contextlib
import json
import threading

import uvloop

from inferd.api.app import App
from inferd.api.gate.listener import listen
from inferd.api.model import TextModel
from inferd.api.server import answering
from inferd.api.settings import ServerSettings
from inferd.engine.messages import EngineInfo, Logprobs, Output, Stats
from inferd.text.tokenizer import Tokenizer
from tests.support.serving.server import HttpClient
from tests.support.serving.vocabularies import VOCAB_SIZE, pretrained


class Loop:
    """An event loop in a thread of its own."""

    def __init__(self):
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class ScriptedEngine:
    info = EngineInfo(max_model_len=4096, max_num_seqs=4, vocab_size=VOCAB_SIZE, device="cpu")
    is_stalled, silent_s = False, 0.0

    def __init__(self):
        self.script = []
        """The tokens of every reply. None waits for ever, and a string is an error."""
        self.run_tokens = 1
        self.requests = []
        self.kept = {}
        """What each request that was stopped from outside kept."""
        self.running = set()
        self.on_forget = []
        self.pixels = {}
        """By their images' digests. Like the real engine, it asks only for those that it lacks."""

    async def generate(self, request, pixels=None):
        self.requests.append(request)
        self.running.add(request.id)
        given, script = 0, self.script
        try:
            for index, image in enumerate(request.images):
                if image.digest not in self.pixels:
                    self.pixels[image.digest] = await pixels(index)
            while True:
                if script[given] is None:
                    await asyncio.Future()
                output = self._output(request, script, given)
                given += len(output.tokens)
                if output.finish:
                    self.running.discard(request.id)
                yield output
                if output.finish:
                    return
                await asyncio.sleep(0)
        finally:
            self.stop(request.id, given)

    def stop(self, request_id, kept_tokens):
        if request_id in self.running:
            self.kept[request_id] = kept_tokens
            self.running.discard(request_id)

    @property
    def stats(self):
        counts = dict.fromkeys(["waiting", "transfers", "preemptions", "failed_loads", "steps", "step_tokens"], 0)
        groups = {"units_total": {"attention": 9}, "units_in_use": {"attention": 0}, "cache_blocks": 9}
        cache = {"cached_tokens": {"ram": 64}, "lookup_stops": {"no_snapshot": 2}, "kvd_attached": True}
        return Stats(running=len(self.running), drafted_tokens=6, accepted_tokens=5, **counts, **groups, **cache)

    def _output(self, request, script, given):
        if isinstance(script[given], str):
            return Output(request.id, [], "error", script[given])
        output = Output(request.id, [], cached=None if given else {"gpu": 0, "ram": 1})
        for token in script[given : given + self.run_tokens]:
            output.tokens.append(token)
            if token in request.stop_token_ids or given + len(output.tokens) == request.max_tokens:
                output.finish = "stop" if token in request.stop_token_ids else "length"
                break
        if request.logprobs is not None:
            output.logprobs = [_scores(token, request.logprobs) for token in output.tokens]
        if request.prompt_logprobs is not None and not given:
            output.prompt_logprobs = [_scores(token, request.prompt_logprobs) for token in request.prompt[1:]]
        return output


def _scores(token, count):
    return Logprobs(-token / 100, [token, 65, 66][:count], [-token / 100, -20.0, float("-inf")][:count])


class InProcessServer(HttpClient):
    def __init__(self, loop, engine, model, api_keys=(), max_connections=256, **settings):
        self.engine, self.model, self._loop = engine, model, loop
        loop.run(self._start(ServerSettings(("tiny", "org/alias"), api_keys=api_keys, **settings), max_connections))

    def say(self, text, run_tokens=1):
        """Makes a scripted engine reply with this text, and then end its turn."""
        self.engine.script = [*self.model.tokenizer.encode(text), self.model.tokenizer.eos_id]
        self.engine.run_tokens = run_tokens

    def prompt(self):
        """The text of the last prompt that a scripted engine was given."""
        return self.model.tokenizer.decode(list(self.engine.requests[-1].prompt))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._loop.run(self._running.aclose())

    async def _start(self, settings, max_connections):
        self.app, listener = App(settings, max_connections), listen(settings.host, 0)
        self.app.open(self.engine, self.model)
        self._running = contextlib.AsyncExitStack()
        await self._running.enter_async_context(answering(self.app, listener))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"


def text_model(folder, family, template, generation=None, **parsers):
    """`family` None has no tokenizer."""
    (folder / "config.json").write_text(json.dumps({"model_type": {"qwen": "qwen3", "gemma": "gemma4"}.get(family)}))
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    return TextModel.load(str(folder), family and Tokenizer(pretrained(family), template), **parsers)
