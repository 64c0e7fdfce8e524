"""Memory that requests share. When it runs out, the request that holds far more than the asker is the one to go."""

from collections.abc import Callable

from inferd.api.errors import ApiError


class Budget:
    def __init__(self, capacity_bytes: int, purpose: str) -> None:
        self.capacity_bytes = capacity_bytes
        self.purpose = purpose
        self.held_bytes = 0
        self.shares: set[Share] = set()

    def exhausted(self) -> ApiError:
        message = f"the server's {self.capacity_bytes >> 20} MiB for {self.purpose} are in use; try again"
        return ApiError(429, message, "server_busy")


class Share:
    """One request's part of a budget. `end` is called if it has to make room for another."""

    def __init__(self, budget: Budget, end: Callable[[ApiError], None]) -> None:
        self.held_bytes = 0
        self._budget = budget
        self._end = end
        self._is_closed = False

    def take(self, size_bytes: int) -> None:
        """Raises a 429 if only requests of a like size could make room, since those came first."""
        budget = self._budget
        if self._is_closed:
            return
        while budget.held_bytes + size_bytes > budget.capacity_bytes:
            largest = max(budget.shares, key=lambda share: share.held_bytes, default=self)
            if largest.held_bytes <= 2 * (self.held_bytes + size_bytes):
                raise budget.exhausted()
            largest.close()
            largest._end(budget.exhausted())
        budget.shares.add(self)
        budget.held_bytes += size_bytes
        self.held_bytes += size_bytes

    def give_back(self, size_bytes: int) -> None:
        size_bytes = min(size_bytes, self.held_bytes)  # A share that had to make room holds nothing any more.
        self._budget.held_bytes -= size_bytes
        self.held_bytes -= size_bytes

    def close(self) -> None:
        """What a request still takes on its way out is not counted."""
        self._is_closed = True
        self.give_back(self.held_bytes)
        self._budget.shares.discard(self)
