"""Whether looking for earlier results costs less than computing them again."""

# Digesting an item, looking it up and indexing its result take about a third of this.
_QUICK_SECONDS = 1e-4
_SHARE_WORTH_FINDING = 0.1
_FEWEST_TO_JUDGE = 2048  # A small input is always looked up, since that costs next to nothing.
_TRIAL_SECONDS = 5.0


class ReuseGate:
    """It pauses reuse for a very quick model whose inputs seldom repeat, except for trials."""

    def __init__(self) -> None:
        self._is_quick = self._is_paused = False
        self._timed_at = 0.0, 0
        self._judged_at = 0, 0
        self._trial_at = 0.0

    def timed(self, busy_seconds: float, computed: int) -> None:
        """Both are running totals of the model's."""
        seconds, count = busy_seconds - self._timed_at[0], computed - self._timed_at[1]
        if count >= _FEWEST_TO_JUDGE // 8:
            self._is_quick = seconds / count < _QUICK_SECONDS
            self._timed_at = busy_seconds, computed

    def lets_in(self, looked_for: int, found: int, now: float) -> bool:
        """Whether to look up the next chunk. Both counts are running totals."""
        count, hits = looked_for - self._judged_at[0], found - self._judged_at[1]
        if count >= _FEWEST_TO_JUDGE:
            self._is_paused = hits < _SHARE_WORTH_FINDING * count
            self._judged_at = looked_for, found
        if self._is_paused and self._is_quick and now < self._trial_at:
            return False
        self._trial_at = now + _TRIAL_SECONDS
        return True
