"""Claude Code begins its system prompt with a line for Anthropic's billing, which changes from request to request.

It says nothing to the model and would end every hit at once, so it is left out. Proxies pass it on in any dialect.
"""

import dataclasses
import re

import msgspec

from inferd.api.core.request import ChatRequest

# Some proxies join the blocks with nothing between them, so the prompt may begin right after the last semicolon.
_LINE = re.compile(r"x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\s]*;)++(?=\S)|.*)[\r\n]*", re.IGNORECASE)


def without_billing_line(request: ChatRequest) -> ChatRequest:
    first = request.messages[0]
    if first.role not in ("system", "developer") or not (line := _LINE.match(first.content)):
        return request
    if line.end() == len(first.content) and len(request.messages) > 1:
        return dataclasses.replace(request, messages=request.messages[1:], places=request.places[1:])
    marks = tuple(max(0, mark - line.end()) for mark in first.marks)
    first = msgspec.structs.replace(first, content=first.content[line.end() :], marks=marks)
    return dataclasses.replace(request, messages=[first, *request.messages[1:]])
