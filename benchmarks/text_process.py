"""What the text process adds to a request: a long chat's next turn, a long prompt of ids, and tools' grammars.

python -m benchmarks.text_process [TEMPLATE.jinja ...]
"""

import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoTokenizer

from inferd.api.core.prepare import prepare_chat
from inferd.api.decoding import decode_body
from inferd.api.dialects.chat.request import ChatBody, read_chat
from inferd.api.dialects.completions.request import CompletionBody, decode_prompts, prepare_completion
from inferd.api.model import TextModel
from inferd.engine.messages import EngineInfo, encode_to_engine
from inferd.text.conversation import Conversation, Message
from inferd.text.grammars.grammar import Grammar
from inferd.text.grammars.matcher import GrammarCompiler
from inferd.text.markup import Markup
from inferd.text.prompts.template import ChatTemplate
from inferd.text.tokenizer import Tokenizer, TokenLimit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TOKENS = 32_000
ENGINE = EngineInfo(max_model_len=1 << 18, max_num_seqs=1, vocab_size=248_320, device="cpu")
# The real tokenizers of the Gemma templates have a token for this, as SmolLM2's has for Qwen's turns.
GEMMA_TURN = "<|turn>"


def best_ms(work: Callable[[int], object], repeats: int = 9) -> float:
    """CPU time, of all threads."""
    times_s = []
    for repeat in range(repeats):
        started_s = time.process_time()
        work(repeat)
        times_s.append(time.process_time() - started_s)
    return 1e3 * min(times_s)


def prose(pretrained: Any) -> list[int]:
    """The tokens of this project's own source, as a coding agent would send it."""
    files = sorted((Path(__file__).parents[1] / "inferd").rglob("*.py"))
    return pretrained.backend_tokenizer.encode("\n".join(file.read_text() for file in files)).ids[:CHAT_TOKENS]


def next_turn(pretrained: Any, name: str, source: str, count: int) -> None:
    ids, size = prose(pretrained), CHAT_TOKENS // count
    # Without their brackets the texts spell no control token, which only transformers would take for one.
    texts = [re.sub("[<>]", "", pretrained.decode(ids[at : at + size])) for at in range(0, size * count, size)]
    messages = [Message("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
    tokenizer = Tokenizer(pretrained, source)
    template = ChatTemplate(tokenizer, source, Markup.choose(source, tokenizer.added_ids))

    def chat(repeat: int) -> list[Message]:
        return [*messages, Message("user", f"And what about case {repeat}?")]

    def theirs(repeat: int) -> list[int]:
        options = {"chat_template": source, "add_generation_prompt": True, "return_dict": False}
        said = [{"role": message.role, "content": message.content} for message in chat(repeat)]
        return pretrained.apply_chat_template(said, tokenizer_kwargs={"verbose": False}, **options)

    def ours(repeat: int, salt: str = "") -> list[int]:
        return template.prompt(Conversation(chat(repeat)), TokenLimit.of_counting("messages"), salt).tokens

    ours(-1)
    warm_ms, cold_ms, their_ms = best_ms(ours), best_ms(lambda repeat: ours(repeat, str(repeat))), best_ms(theirs, 3)
    same = "yes" if ours(99) == theirs(99) else "NO"
    print(f"{name:22}{count:9}{their_ms:14.1f}{cold_ms:8.1f}{warm_ms:8.2f}{warm_ms / cold_ms:11.2f}{same:>10}")


def token_prompt() -> None:
    model = TextModel.load(MODEL, None)
    data = msgspec.json.encode({"prompt": random.choices(range(ENGINE.vocab_size), k=32_768)})

    def ours(_: int) -> bytes:
        body = decode_body(data, CompletionBody)
        job = prepare_completion(body, decode_prompts(body.prompt, ENGINE), model, ENGINE)
        return encode_to_engine(job.requests[0])

    bare_ms = best_ms(lambda _: msgspec.json.decode(data))
    print(f"32,768 token ids, from body to engine message: {best_ms(ours):.2f} ms (decoding alone: {bare_ms:.2f} ms)")


def tool_grammars(pretrained: Any, syntax: str) -> None:
    model = TextModel.load(MODEL, Tokenizer(pretrained), tool_call_parser=syntax)
    fields = {"text": {"type": "string"}, "count": {"type": "integer"}, "all": {"type": "boolean"}}
    functions = [{"name": f"f{n}", "parameters": {"properties": fields | {f"p{n}": {}}}} for n in range(30)]
    tools = [{"type": "function", "function": function} for function in functions]
    data = msgspec.json.encode({"messages": [{"role": "user", "content": "Go."}], "tools": tools})

    def grammar(_: int) -> Grammar:
        return prepare_chat(read_chat(decode_body(data, ChatBody)), model, ENGINE).requests[0].grammar or Grammar()

    compiler, lark = GrammarCompiler(MODEL, len(pretrained)), grammar(0)
    compile_ms = best_ms(lambda _: compiler.matcher(lark, []), 1)
    openings = {
        "hermes": '<tool_call>\n{"name": "f1", "arguments": {"text": "',
        "qwen3_coder": "<tool_call>\n<function=f1>\n<parameter=text>\n",
    }
    matcher, words = (
        compiler.matcher(lark, []),
        pretrained.encode("def f(x): return [x + 1, x - 1] if x else None " * 9),
    )
    for token in pretrained.encode(openings[syntax]):
        matcher.accept(token)
    mask_ms = best_ms(lambda _: [(matcher.masks([]), matcher.accept(token)) for token in words], 1) / len(words)
    print(f"30 tools, {syntax}: request {best_ms(grammar):.1f} ms, compiling once {compile_ms:.1f} ms, ", end="")
    print(f"a mask within a string {mask_ms:.3f} ms")


def main() -> None:
    pretrained = AutoTokenizer.from_pretrained(MODEL)
    token_prompt()
    for syntax in ("hermes", "qwen3_coder"):
        tool_grammars(pretrained, syntax)
    pretrained.add_tokens([GEMMA_TURN], special_tokens=True)
    print(f"\nA chat of {CHAT_TOKENS:,} tokens and one new message, rendered and tokenised, in ms")
    print(f"{'template':22}{'messages':>9}{'transformers':>14}{'cold':>8}{'warm':>8}{'warm/cold':>11}{'same ids':>10}")
    templates = {"SmolLM2": pretrained.chat_template} | {
        Path(path).stem: Path(path).read_text() for path in sys.argv[1:]
    }
    for name, source in templates.items():
        for count in (40, 200):
            next_turn(pretrained, name, source, count)


if __name__ == "__main__":
    main()
