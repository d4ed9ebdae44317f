"""Finds the steps of lines that reached the log late and in bursts, as stdout's do under `nohup` or `> file 2>&1`.

A progress bar goes to stderr at once, and is erased and drawn again for each line that is printed above it.
So the steps at which it was erased are, in order, those of the lines that come later.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

MAX_WAITING = 100_000


@dataclass(slots=True)
class Buffering:
    _erased_at: deque[int] = field(default_factory=lambda: deque(maxlen=MAX_WAITING))
    _latest: int = 0  # the last step at which the bar was erased, or that a point took
    _first: dict[str, Any] | None = None  # the first point since the bar was last drawn
    _on_time: dict[str, Any] | None = None  # a burst's last point, if it is of the step that the bar is at
    is_on: bool = False  # whether points are known to come late

    def drawn(self, step: int, was_erased: bool) -> None:
        """Notes a drawing of the training bar."""
        if self._first and not self.is_on:  # that point came on time
            self._erased_at.clear()
            self._latest = self._first["step"]
        elif was_erased and self._on_time:
            self._latest = self._on_time["step"] = step
        elif was_erased and step > self._latest:
            self._erased_at.append(step)
            self._latest = step
        self._first = self._on_time = None

    def place(self, point: dict[str, Any]) -> None:
        """Corrects the step of a point that names none, if it came late."""
        if self._first and not self.is_on and len(self._erased_at) > 1:
            self.is_on, self._first["step"] = True, self._erased_at.popleft()  # readers hold the last events back
        if self.is_on and self._erased_at:
            point["step"] = self._erased_at.popleft()
        elif self.is_on:
            self._on_time = point
        self._first = self._first or point
