"""Chats on the published templates hit the cache, on a real engine with a tiny hybrid model and a real kvd."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import msgspec

from inferd.config import EngineConfig
from inferd.engine.client import EngineClient
from inferd.text.calls.hermes import write_call
from inferd.text.grammars.grammar import Grammar
from tests.support.serving.scripted import InProcessServer, text_model
from tests.support.serving.server import Kvd, wait_for
from tests.support.serving.vocabularies import PUBLISHED, published_template, write_hybrid_model

BLOCK = 64
PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Looks.", "parameters": PARAMETERS}}]
CALLS = {
    "hermes": write_call("f", {"n": 1}),
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
    "gemma4": "<|tool_call>call:f{n:1}<tool_call|>",
}


def shared_length(one, other):
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


class Prompter:
    """Stands before the real engine, and makes it say each chat's next line by means of a grammar."""

    def __init__(self, engine):
        self._engine = engine
        self.lines = {}

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def generate(self, request, pixels):
        return self._engine.generate(msgspec.structs.replace(request, grammar=self.lines[request.cache_salt]), pixels)


class Conversation:
    """A client that sends back what it was told, and knows how much of each prompt the server has seen before."""

    def __init__(self, name, thinking, tools):
        self.name, self.thinking, self.tools = name, thinking, tools
        self.salt = f"{name} {thinking} {bool(tools)}"
        self.messages = [{"role": "system", "content": "Be brief and be right. " * 5}]
        self.sequences = []
        self.server = None

    def ask(self, turn):
        self.messages.append({"role": "user", "content": "the user asks a question " * (3 + 2 * turn % 7) + "?" * turn})
        return self.send("the weather is warm " * (12 if turn == 1 else 1) + "!" * (1 + turn))

    def call(self, round):
        answer = self.send(CALLS[PUBLISHED[self.name][1]])
        (call,) = self.messages[-1]["tool_calls"]
        self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": "the city is warm " * (9 + round)})
        return answer

    def send(self, line, slack=BLOCK):
        fields = {
            "tools": self.tools,
            "cache_salt": self.salt,
            "chat_template_kwargs": {"enable_thinking": self.thinking},
        }
        prompt = self.server.post("/tokenize", {"messages": self.messages, **fields})["tokens"]
        # Each of the usual tokens is a lexeme, since a mask would also allow every other way to spell the line.
        tokens = self.server.model.tokenizer.encode(self._thought(prompt) + line)
        self.server.engine.lines[self.salt] = Grammar("start: " + " ".join(f"<[{token}]>" for token in tokens))
        answer = self.server.chat(self.messages, 500, **fields)
        assert answer.body["prompt_token_ids"] == prompt
        assert bool(answer.choice["message"].get("reasoning_content")) == self.thinking
        known = max((shared_length(prompt, old) for old in self.sequences), default=0)
        assert known - slack <= answer.cached_tokens <= known, (self.salt, len(self.messages))
        self.sequences.append(prompt + answer.tokens)
        self.messages.append(answer.choice["message"])
        return answer

    def _thought(self, prompt):
        model = self.server.model
        if not self.thinking:
            return ""
        syntax, opened = model.markup.reasoning, model.markup.thinking_after(model.tokenizer.decode(prompt)) == "open"
        gap = "" if syntax.label else "\n\n"
        return ("" if opened else f"{syntax.open}{syntax.label}\n") + f"the assistant thinks\n{syntax.close}{gap}"


@contextlib.contextmanager
def serving(loop, folder, kvd, chats):
    """One engine serves every template, each behind an application of its own."""
    config = EngineConfig(
        model=str(folder),
        tokenizer=str(folder),
        device="cpu",
        load_format="dummy",
        max_num_seqs=32,
        kv_cache_memory_bytes=256 << 20,
        kvd_dir=str(kvd.directory),
    )
    engine = loop.run(EngineClient.start(config))
    try:
        wait_for(lambda: engine.stats.kvd_attached)
        with contextlib.ExitStack() as stack:
            for chat in chats:
                model = text_model(folder / "text", "both", published_template(chat.name))
                chat.server = stack.enter_context(InProcessServer(loop, Prompter(engine), model))
            yield
    finally:
        loop.run(engine.close())


def before_the_restart(chat):
    if chat.tools:
        chat.messages.append({"role": "user", "content": "the user asks a question " * 20})
    for step in range(3 if chat.tools else 5):
        chat.call(step) if chat.tools else chat.ask(step)


def after_the_restart(chat):
    first = chat.call(3) if chat.tools else chat.ask(5)
    assert first.tiers == {"ram": first.cached_tokens}
    if chat.tools:
        chat.call(4)
        chat.send("done")
        chat.ask(0)
        return
    answers = {turn: chat.ask(turn) for turn in range(6, 10)}

    chat.messages.pop()
    chat.send("a regenerated reply")
    # An edited message leaves the old prompt between two snapshots, so it resumes from the turn before at the least.
    for turn in (9, 8):
        del chat.messages[2 * turn + 2 :]
        chat.messages[-1] = {"role": "user", "content": chat.messages[-1]["content"] + " and more"}
        edited = chat.send("another reply", slack=1000)
        assert edited.cached_tokens >= answers[turn].cached_tokens > 0

    # Other chats on this system prompt resume at its end.
    for number in range(2):
        chat.messages[1:] = [{"role": "user", "content": f"{number} " + "the user asks a question " * 20}]
        other = chat.send("yes")
    assert other.cached_tokens >= BLOCK


def test_ten_turns_and_five_tool_rounds_recompute_at_most_a_block_more_than_what_changed(loop, tmp_path):
    for name in PUBLISHED:
        published_template(name)  # Skips at once without them.
    folder = write_hybrid_model(tmp_path, "both")
    (folder / "text").mkdir()
    chats = [
        Conversation(name, thinking, tools)
        for name in PUBLISHED
        for thinking in (True, False)
        for tools in (None, TOOLS)
    ]
    with Kvd("--ram", "256M") as kvd, ThreadPoolExecutor(len(chats)) as pool:
        with serving(loop, folder, kvd, chats):
            list(pool.map(before_the_restart, chats))
        kvd.restart()
        with serving(loop, folder, kvd, chats):
            list(pool.map(after_the_restart, chats))
