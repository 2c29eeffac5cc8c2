"""Models of the ways in which a remote server limits its callers, and a simulated run on them."""

import heapq
import math
import random
from collections import deque

from pipeline.policy.concurrency.limiter import Limiter

REFUSAL_SECONDS = 0.005


class Server:
    """It serves `capacity` calls at once, or as many a second, each in `seconds` on average.

    `kind` is "cap", "queue", "bucket", "window" or "batching", a queue whose calls slow each other.
    """

    def __init__(self, kind, capacity, seconds=1.0, spread=0.1, changes=(), seed=0):
        self.kind, self._capacity, self._seconds, self._spread = kind, capacity, seconds, spread
        self._changes, self._chance = changes, random.Random(seed)
        self._tokens, self._filled_at, self.running = capacity, 0.0, 0

    def capacity(self, now):
        return next((x for at, x in reversed(self._changes) if now >= at), self._capacity)

    def accepts(self, now):
        capacity = self.capacity(now)
        if self.kind == "bucket":
            self._tokens = min(capacity, self._tokens + (now - self._filled_at) * capacity)
        elif self.kind == "window" and int(now) > int(self._filled_at):
            self._tokens = capacity
        elif self.kind != "window":
            return capacity > 0 and (self.kind != "cap" or self.running < capacity)
        self._filled_at, has_token = now, self._tokens >= 1
        self._tokens -= has_token
        return has_token

    def has_room(self, now):
        return self.kind not in ("queue", "batching") or self.running < self.capacity(now)

    def seconds(self, now):
        slowing = 0.3 + 0.7 * self.running / self.capacity(now) if self.kind == "batching" else 1
        mu = math.log(self._seconds) - self._spread**2 / 2
        return slowing * self._chance.lognormvariate(mu, self._spread)

    def most_calls(self, seconds):
        """What a caller who knew all this could get through."""
        per_second = 1 if self.kind in ("bucket", "window") else 1 / self._seconds
        return per_second * sum(self.capacity(at) for at in range(round(seconds - self._seconds)))


def simulate(server, seconds=60, most=None, per_minute=None):
    """Returns the calls answered, the calls refused, and the policy."""
    policy, now, answered, refused = Limiter(0.0, most, per_minute, 600), 0.0, 0, 0
    events, queued = [], deque()
    while now < seconds:
        while not (wait := policy.seconds_until_start(now)) and now < seconds:
            ticket = policy.start(now)
            if server.accepts(now):
                queued.append(ticket)
            else:
                heapq.heappush(events, (now + REFUSAL_SECONDS, ticket, False))
            _serve(server, queued, events, now)
        if not events or now + wait < events[0][0]:
            now += max(wait, 1e-4)
            continue
        now, ticket, is_answer = heapq.heappop(events)
        if is_answer:
            server.running, answered = server.running - 1, answered + 1
            policy.answered(ticket, now)
            _serve(server, queued, events, now)
        else:
            refused += 1
            policy.refused(ticket, now)
    return answered, refused, policy


def _serve(server, queued, events, now):
    while queued and server.has_room(now):
        server.running += 1
        heapq.heappush(events, (now + server.seconds(now), queued.popleft(), True))
