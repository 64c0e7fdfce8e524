"""What is wrong with a request."""


class InputError(Exception):
    """The sender's mistake. `field` is where it lies in the request, such as `messages[2].content`."""

    def __init__(self, field: str | None, problem: str, code: str | None = None) -> None:
        super().__init__(problem)
        self.field = field
        self.problem = problem
        self.code = code

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}" if self.field else self.problem


class TooLongError(InputError):
    prompt_tokens: int
    """At least so many."""
    limit: int


def too_long(field: str, tokens: int | str, limit: int, prompt_tokens: int | None = None) -> TooLongError:
    # Agents compact their history when they see this code, or the words "maximum context length".
    problem = f"this model's maximum context length is {limit} tokens, but the request needs {tokens}"
    error = TooLongError(field, problem, "context_length_exceeded")
    error.prompt_tokens, error.limit = prompt_tokens or limit, limit
    return error
