"""Finds the rate at which a server accepts calls."""

_SHORTEST_SPAN_SECONDS, _FEWEST_IN_A_SPAN = 0.7, 3
_MARGIN, _MOST_DOUBTFUL_CUT = 0.97, 0.88
_GROWTH_A_STEP = 0.012
_CALLS_A_STEP, _LONGEST_STEP_SECONDS = 12, 3.0
_LOW_RATE, _HASTY_CUT = 16.0, 0.8


class Pacing:
    """A server has no allowance left when it refuses. So what it accepted between two refusals,
    over the time between them, is its rate. Without refusals the rate grows, faster and faster."""

    def __init__(self, rate: float, accepted: int, now: float) -> None:
        self.rate = rate
        self._span_began = self._grown = now, accepted
        self._steps = 0

    def refused(self, accepted: int, now: float) -> None:
        """`accepted` is a running total."""
        seconds, count = now - self._span_began[0], accepted - self._span_began[1]
        self._grown, self._steps = (now, accepted), 0
        if seconds >= _SHORTEST_SPAN_SECONDS and count >= _FEWEST_IN_A_SPAN:
            # A server that counts by whole seconds or minutes makes a short span look slow.
            floor = self.rate * (_MOST_DOUBTFUL_CUT if count / seconds > 0.6 * self.rate else 0.25)
            self.rate = max(floor, _MARGIN * min(self.rate, count / seconds))
            self._span_began = now, accepted
        elif self.rate < _LOW_RATE:  # Each refusal is then too large a share to wait for more.
            self.rate *= _HASTY_CUT

    def resume(self, accepted: int, now: float) -> None:
        """After an outage, whose length says nothing of the rate."""
        self._span_began = self._grown = now, accepted

    def grow(self, accepted: int, now: float) -> None:
        seconds, count = now - self._grown[0], accepted - self._grown[1]
        if seconds >= _LONGEST_STEP_SECONDS or (seconds >= 1 and count >= _CALLS_A_STEP):
            self._grown, self._steps = (now, accepted), self._steps + 1
            self.rate *= 1 + min(1.0, _GROWTH_A_STEP * 3 ** min(max(0, self._steps - 3), 8))
