"""Fake workers. They answer, wait, hang and die as real ones do."""

from collections import defaultdict, deque

from pipeline.protocol import messages as said
from pipeline.protocol import orders
from pipeline.protocol.messages import Ending, InputTask, Store
from pipeline.protocol.stages import Stage
from tests.scheduler.simulation.world import CALL_SECONDS, LETHAL

BATCH_ITEMS, ITEMS_TO_HOLD, FLUSH_SECONDS = 16, 48, 0.02


class Call:
    """A thread's stay in a hook. `shown` is what the board would say of it."""

    def __init__(self, tasks, shown):
        self.tasks, self.shown = tasks, shown


class Process:
    def __init__(self, pool, role):
        self.pool, self.world, self.role, self.stage = pool, pool.world, role, role.stage
        self.threaded = self.stage in (Stage.INPUT, Stage.LOOKUP) or (
            self.stage is Stage.WRITE and not role.info.serial_write
        )
        self.alive, self.ready, self.stopped = True, False, False
        self.unanswered = {}
        self.unheard = 0  # Answers on their way.
        self.last_answer = None
        self._inbox, self.calls = deque(), []
        self._heard_at = 0.0
        self._draining = False
        self._received = self._finished = 0
        self._busy_seconds = 0.0
        self.world.after(self.world.chance.uniform(0.01, 2 if role.device else 0.2), self._start)

    def say(self, event):
        """Its messages arrive in order, but may be late."""
        self.delay(0.0001)
        self.unheard += isinstance(event, said.Processed)
        self.world.after(self._heard_at - self.world.now, self.pool.arrive, self, event)

    def delay(self, seconds):
        self._heard_at = max(self._heard_at, self.world.now) + seconds

    def die(self, cause, calls=None):
        if not self.alive:
            return
        self.alive, running = False, {}
        for call in self.calls if calls is None else calls:
            running |= call.shown
        self.say(said.Died(cause, f"it was {cause}", "", running, alone=len(self.calls) <= 1))
        self._inbox.clear()
        self.calls = []

    def receive(self, message):
        if isinstance(message, said.Drain):
            self._draining = message.on
        elif not isinstance(message, said.Cores):
            self.unanswered[message.id] = message
            if not self.alive:
                return
            if not isinstance(message, InputTask) and message.parcel.lost:
                del self.unanswered[message.id]
                self.say(said.Vanished(message.id))
                return
            self._inbox.append(message)
            self._received += getattr(message, "items", 0)
            self._report()
        self._go_on()

    def _start(self):
        if self.alive and self.role.device in self.pool.unusable:
            self.world.dealt["unusable GPU"] += 1
            self.say(said.Unusable("it is too old"))
            self.die("crashed")
        elif self.alive:
            self.ready = True
            self.say(said.Ready())
            self._report()

    def _report(self):
        if self.stage is Stage.INFER:
            wanted = max(0, ITEMS_TO_HOLD - (self._received - self._finished))
            self.say(said.Credit(wanted, self._received, self._busy_seconds, self._finished, 8, 1))

    def _go_on(self, flush=False):
        while self.alive and self._inbox and (self.threaded or not self.calls):
            if self.stage is Stage.INFER and not self._inbox[0].isolated:
                full = sum(each.items for each in self._inbox) >= BATCH_ITEMS
                if not (full or flush or self._draining):
                    self.world.after(FLUSH_SECONDS, self._go_on, True)
                    return
            tasks = [self._inbox.popleft()]
            while self.stage is Stage.INFER and self._inbox:  # A batch spans chunks.
                if sum(each.items for each in tasks) >= BATCH_ITEMS:
                    break
                tasks.append(self._inbox.popleft())
            self._call(tasks)

    def _call(self, tasks):
        members = [
            (task, at, task.parcel.records[at])
            for task in tasks
            if not isinstance(task, InputTask)
            for at in task.pick
        ]
        hooked = [each for each in members if each[2].items or self.stage is Stage.PREPROCESS]
        lethal = (each for each in hooked if each[2].fate in LETHAL and each[2].stage is self.stage)
        culprit = next(lethal, None)
        shown = {}
        if hooked and (self.stage is Stage.PREPROCESS or tasks[0].singly):
            task, at, _ = culprit or self.world.chance.choice(hooked)
            shown = {task.id: [at]}
        elif hooked:
            for task, at, _ in hooked:
                shown.setdefault(task.id, []).append(at)
            whole = (each for each in tasks if len(shown.get(each.id, ())) == len(each.pick) > 1)
            shown |= dict.fromkeys(each.id for each in whole)
        self.calls.append(call := Call(tasks, shown))
        fixed, each = self.pool.costs[self.stage]
        seconds = (fixed + each * len(members)) * self.world.chance.uniform(0.5, 1.5)
        if culprit:
            fate = culprit[2].fate
            self.world.after(CALL_SECONDS if fate == "hung" else seconds, self._succumb, call, fate)
        else:
            self.world.after(seconds, self._finish, call, seconds)

    def _succumb(self, call, fate):
        if self.alive:
            self.world.dealt[f"record {fate}"] += 1
            self.die(fate, [call] if fate == "hung" else None)

    def _finish(self, call, seconds, waited=False):
        if not self.alive:
            return
        uses_server = self.stage in (Stage.INPUT, Stage.LOOKUP, Stage.WRITE)
        if uses_server and self.world.now < self.pool.outage_until:
            call.shown = {}
            self.say(said.Waiting(id(call), "MongoDB", outage=True))
            self.world.after(1.0, self._finish, call, seconds, True)
            return
        if waited:
            self.say(said.Resumed(id(call)))
        self.calls.remove(call)
        self._busy_seconds += seconds
        for task in call.tasks:
            del self.unanswered[task.id]
            self._finished += getattr(task, "items", 0)
            self.last_answer = self._answer(task, seconds)
            self.say(self.last_answer)
        self._report()
        self._go_on()

    def _answer(self, task, seconds):
        if not isinstance(task, InputTask):
            records = [task.parcel.records[at] for at in task.pick]
            return self._processed(task.id, records, isinstance(task.destination, Store), seconds)
        if not isinstance(order := task.order, orders.Check):
            return said.Answered(task.id, orders.Replaced([]))
        everyone = self.pool.staged[order.block.folder]
        records = [everyone[row] for row in order.rows or order.block.rows]
        return self._processed(task.id, records, True, seconds)

    def _processed(self, task, records, stores, seconds):
        ended, failures, passed = defaultdict(list), [], []
        for record in records:
            fate = record.fate if record.stage is self.stage else None
            if fate == "raises":
                failures.append(said.Failure(record.row, self.stage, "it raised"))
            elif fate == "unchanged":
                ended[Ending.UNCHANGED].append(record.row)
            elif self.stage is Stage.WRITE:
                record.caller.written(record)
                ended[Ending.STORED if record.items else Ending.DROPPED].append(record.row)
            elif fate == "dropped" and stores and not record.caller.has_old_documents:
                ended[Ending.DROPPED].append(record.row)
            else:
                passed.append(record)
        onward = None
        if passed:
            items = len(passed) if self.stage is Stage.INPUT else sum(each.items for each in passed)
            parcel = self.pool.parcel(passed, self.stage, items)
            onward = said.Passed(
                parcel, [each.row for each in passed], items, sum(map(len, passed))
            )
        return said.Processed(task, onward, dict(ended), failures, seconds=seconds)
