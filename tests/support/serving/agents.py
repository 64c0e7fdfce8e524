"""One agent for each dialect, on its official client, which validates every reply and event by its own types.

Each keeps its history as its dialect's agents do, and reports a reply in the same terms as the others.
"""

import json
from dataclasses import dataclass, field

import anthropic
import openai


@dataclass
class Said:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)
    """The name and arguments of each. A call that was cut off has None for arguments."""
    finish: str = "stop"
    """`stop`, `calls` or `length`."""
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    output_tokens: int = field(default=0, compare=False)
    hit_end: dict | None = field(default=None, compare=False)

    @property
    def counts(self):
        return self.prompt_tokens, self.cached_tokens, self.output_tokens


def openai_client(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


def anthropic_client(server, key="none"):
    return anthropic.Anthropic(
        base_url=server.url, api_key=key, max_retries=0, timeout=240, _strict_response_validation=True
    )


class Agent:
    """`tools` maps names to schemas, and `extra` holds fields that all dialects take under one name."""

    new_client = staticmethod(openai_client)

    def __init__(self, client, system=None, tools=None, **extra):
        self.client, self.system, self.tools, self.extra = client, system, tools or {}, extra
        self.history = []
        self.open_calls = []

    def hear(self, text):
        self.history.append({"role": "user", "content": text})
        return self

    def turn(self, stream=False, max_tokens=1000, must_call=False, stop=None):
        """Asks for the next reply, and adds it to the history."""
        return self._turn(stream, max_tokens, must_call, stop)


class ChatAgent(Agent):
    def report(self, result):
        self.history += [{"role": "tool", "tool_call_id": id, "content": result} for id in self.open_calls]

    def _turn(self, stream, max_tokens, must_call, stop):
        functions = [{"name": name, "description": "A tool.", "parameters": s} for name, s in self.tools.items()]
        fields = {
            "model": "tiny",
            "messages": [{"role": "system", "content": self.system}] * bool(self.system) + self.history,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": "required" if must_call else "auto",
            "max_completion_tokens": max_tokens,
            "stop": stop,
            "extra_body": self.extra,
        }
        if stream:
            *chunks, last = self.client.chat.completions.create(
                **fields, stream=True, stream_options={"include_usage": True}
            )
            message, finish = _joined([chunk.choices[0].delta for chunk in chunks]), chunks[-1].choices[0].finish_reason
        else:
            last = self.client.chat.completions.create(**fields)
            message, finish = last.choices[0].message.model_dump(exclude_none=True), last.choices[0].finish_reason
        self.history.append(message)
        calls, usage = message.get("tool_calls", ()), last.usage
        self.open_calls = [call["id"] for call in calls]
        return Said(
            message.get("reasoning_content", ""),
            message.get("content", ""),
            [(call["function"]["name"], _arguments(call["function"]["arguments"])) for call in calls],
            "calls" if finish == "tool_calls" else finish,
            *(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens),
            getattr(usage.prompt_tokens_details, "hit_end", None),
        )


class ResponsesAgent(Agent):
    """Sends its whole history each time."""

    def report(self, result):
        self.history += [{"type": "function_call_output", "call_id": id, "output": result} for id in self.open_calls]

    def _input(self):
        return {"input": self.history, "store": False}

    def _remember(self, response):
        self.history += [item.model_dump(exclude_none=True) for item in response.output]

    def _turn(self, stream, max_tokens, must_call, stop):
        tools = [{"name": name, "description": "A tool.", "parameters": s} for name, s in self.tools.items()]
        response = self.client.responses.create(
            model="tiny",
            instructions=self.system,
            tools=[{"type": "function", **tool} for tool in tools],
            tool_choice="required" if must_call else "auto",
            max_output_tokens=max_tokens,
            stream=stream,
            extra_body=self.extra | {"stop": stop},
            **self._input(),
        )
        response = final_response(response) if stream else response
        self._remember(response)
        calls, usage = [item for item in response.output if item.type == "function_call"], response.usage
        self.open_calls = [call.call_id for call in calls]
        return Said(
            "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            response.output_text,
            [(call.name, json.loads(call.arguments) if call.status == "completed" else None) for call in calls],
            "length" if response.status == "incomplete" else "calls" if calls else "stop",
            *(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
            getattr(usage.input_tokens_details, "hit_end", None),
        )


class ChainingAgent(ResponsesAgent):
    """Sends only what is new, with `previous_response_id`."""

    previous_id = None

    def _input(self):
        return {"input": self.history, "previous_response_id": self.previous_id}

    def _remember(self, response):
        self.history, self.previous_id = [], response.id


class MessagesAgent(Agent):
    new_client = staticmethod(anthropic_client)

    def report(self, result):
        self.hear([{"type": "tool_result", "tool_use_id": id, "content": result} for id in self.open_calls])

    def _turn(self, stream, max_tokens, must_call, stop):
        fields = {
            "model": "tiny",
            "system": self.system or anthropic.omit,
            "messages": self.history,
            "tools": [{"name": name, "description": "A tool.", "input_schema": s} for name, s in self.tools.items()],
            "tool_choice": {"type": "any" if must_call else "auto"},
            "max_tokens": max_tokens,
            "stop_sequences": stop or [],
            "extra_body": self.extra,
        }
        reply = self.client.messages.create(**fields, stream=stream)
        message = final_message(reply) if stream else reply.model_dump(exclude_none=True)
        self.history.append({"role": "assistant", "content": message["content"]})
        calls, usage = [block for block in message["content"] if block["type"] == "tool_use"], message["usage"]
        self.open_calls = [call["id"] for call in calls]
        cached_tokens = usage["cache_read_input_tokens"]
        prompt_tokens = usage["input_tokens"] + usage["cache_creation_input_tokens"] + cached_tokens
        return Said(
            "".join(block.get("thinking", "") for block in message["content"]),
            "".join(block.get("text", "") for block in message["content"]),
            # The tests' calls all have arguments.
            [(call["name"], call["input"] or None) for call in calls],
            {"max_tokens": "length", "tool_use": "calls"}.get(message["stop_reason"], "stop"),
            *(prompt_tokens, cached_tokens, usage["output_tokens"]),
            usage.get("hit_end"),
        )


AGENTS = (ChatAgent, ResponsesAgent, ChainingAgent, MessagesAgent)


def final_response(stream):
    """The response that a stream ends with, after checking that its events come in order and add up to it."""
    created, in_progress, *events, last = everything = list(stream)
    assert [event.sequence_number for event in everything] == list(range(len(everything)))
    assert (created.type, in_progress.type, created.response.output) == ("response.created", "response.in_progress", [])
    assert last.type == f"response.{last.response.status}" and last.response.id == created.response.id
    items, opened, text = [], None, ""
    for event in events:
        assert event.output_index == len(items)
        if event.type == "response.output_item.added":
            assert opened is None
            opened, text = event.item, ""
        elif event.type == "response.output_item.done":
            assert event.item.id == opened.id
            assert opened.type == "tool_search_call" or text == _text_of(event.item)
            items, opened = [*items, event.item], None
        else:
            assert event.item_id == opened.id
            if event.type.endswith(".delta"):
                text += event.delta
            else:
                assert text == _text_of(getattr(event, "part", event))
    assert opened is None and items == last.response.output
    return last.response


def final_message(stream):
    """The message that a stream's events add up to, after checking their order."""
    start, *events, delta, stop = (event.model_dump(exclude_none=True) for event in stream)
    assert (start["type"], delta["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    message, opened = start["message"], None
    for event in events:
        assert event["index"] == len(message["content"])
        if event["type"] == "content_block_start":
            assert opened is None
            opened = event["content_block"]
        elif event["type"] == "content_block_delta":
            (name,) = event["delta"].keys() - {"type"}
            opened[name] = opened.get(name, "") + event["delta"][name]
        else:
            if opened["type"] == "tool_use":
                opened["input"] = _arguments(opened.pop("partial_json", "")) or {}
            message["content"].append(opened)
            opened = None
    assert opened is None
    return message | delta["delta"] | {"usage": message["usage"] | delta["usage"]}


def _text_of(thing):
    thing = thing.content[0] if getattr(thing, "content", None) else thing
    return next(getattr(thing, name) for name in ("text", "arguments", "input") if hasattr(thing, name))


def _joined(deltas):
    message, calls = {"role": "assistant"}, []
    for delta in deltas:
        for name in ("content", "reasoning_content"):
            if text := getattr(delta, name, None):
                message[name] = message.get(name, "") + text
        for call in delta.tool_calls or ():
            if call.id:
                calls.append(
                    {"id": call.id, "type": call.type, "function": {"name": call.function.name, "arguments": ""}}
                )
            assert call.index == len(calls) - 1
            calls[-1]["function"]["arguments"] += call.function.arguments
    return message | ({"tool_calls": calls} if calls else {})


def _arguments(text):
    try:
        return json.loads(text)
    except ValueError:
        return None
