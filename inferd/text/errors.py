"""What is wrong with a request."""


class InputError(Exception):
    """The sender's mistake. `field` is where it lies in the request, such as `messages[2].content`."""

    def __init__(self, field: str | None, problem: str, code: str | None = None) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.code = code


def too_long(field: str, tokens: int | str, limit: int) -> InputError:
    # Agents compact their history when they see this code, or the words "maximum context length".
    problem = f"this model's maximum context length is {limit} tokens, but the request needs {tokens}"
    return InputError(field, problem, "context_length_exceeded")
