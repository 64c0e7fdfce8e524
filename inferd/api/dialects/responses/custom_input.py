"""Takes a custom tool's input out of the arguments of the function that stands for it, as they arrive."""

import json
import re

from inferd.api.dialects.responses.tools import CUSTOM_ARGUMENT

_OPENING = re.compile(rf'\s*{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
_LONGEST_OPENING = 256
# Characters and whole escapes. The first half of a surrogate pair waits for its second.
_READABLE = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|\\u(?!d[89a-f])[\da-f]{4})*+', re.I
)


class CustomInput:
    def __init__(self) -> None:
        self._unread = ""
        self._opened = False

    def feed(self, fragment: str) -> str:
        """The input's next characters."""
        self._unread += fragment
        if not self._opened:
            if not (opening := _OPENING.match(self._unread, 0, _LONGEST_OPENING)):
                return ""
            self._opened, self._unread = True, self._unread[opening.end() :]
        readable = _READABLE.match(self._unread)
        assert readable is not None
        self._unread = self._unread[readable.end() :]
        return json.loads(f'"{readable[0]}"', strict=False)

    def rest(self) -> str:
        """Of a whole call. Arguments of another shape are passed on as they are, for the tool to refuse."""
        return "" if self._opened else self._unread
