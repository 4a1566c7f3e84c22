"""A scheduler with no model: a token's KV is a hash of all the tokens up to it."""

from blockq.protocol.request import Request
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.memory.snapshots import StatePool
from blockq.worker.scheduling.recurrent import RecurrentScheduler
from blockq.worker.scheduling.scheduler import Scheduler
from blockq.worker.scheduling.sequence import Sequence
from blockq.worker.scheduling.windows import WindowPool, WindowScheduler, WindowTiling

PAGE = 8


class Generating(Sequence):
    def __init__(self, prompt, request):
        super().__init__(request, list(prompt), len(prompt) - 1)
        self.prompt_length = len(prompt)

    @property
    def made(self):
        return len(self.tokens) - self.prompt_length


class Simulation:
    pauses = True

    def __init__(self, pages=1000, tokens=64, rows=8, idle_limit=1000, reuse=True):
        self.tokens, self.rows = tokens, rows
        self.pool, scheduler = self._parts(pages, idle_limit)
        self.scheduler = scheduler(self.pool, rows, self._copy, prefix_reuse=reuse)
        self.kv = {}
        self.live = []
        self.computed = 0

    def _parts(self, pages, idle_limit):
        return PagePool(PAGE, pages, idle_limit), Scheduler

    def _copy(self, source, target):
        self.kv[target] = list(self.kv[source])

    def add(self, prompt, max_tokens=1, n=1, **fields):
        request = Request(max_tokens=max_tokens, **fields)
        leader, *leader.followers = (Generating(prompt, request) for _ in range(n))
        self.scheduler.add(leader)
        self.live.append(leader)
        return leader

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)

    def step(self, allowance=float("inf"), undo=None, pause=False):
        """`undo` is the scheduler's method for a step that goes wrong."""
        step = self.scheduler.schedule(self.tokens, self.rows, allowance)
        assert sum(len(chunk.tokens) for chunk in step.chunks) <= self.tokens
        assert len(step.chunks) <= self.rows
        pause = pause and step.chunks and (step.resume or not self.scheduler.paused)
        pairs = list(zip(step.sequences, step.chunks, strict=True))
        for sequence, chunk in pairs:
            self._write(sequence.tokens, chunk, spoilt=bool(undo or pause))
        if undo:
            undo(step)
            return step
        if pause:
            step.resume = True
            self.scheduler.pause(step)
            return step
        for sequence, chunk in pairs:
            self._read(sequence.tokens, chunk)
        self.scheduler.commit(step)
        for sequence, chunk in pairs:
            self.computed += len(chunk.tokens)
            if chunk.logits and sequence in self.live:
                self._generate(sequence)
        return step

    def _write(self, tokens, chunk, spoilt):
        for at in range(chunk.start, chunk.start + len(chunk.tokens)):
            slots = self.kv.setdefault(chunk.pages[at // PAGE], [None] * PAGE)
            slots[at % PAGE] = None if spoilt else hash(tuple(tokens[: at + 1]))

    def _read(self, tokens, chunk):
        for at in range(chunk.start + len(chunk.tokens)):
            assert self.kv[chunk.pages[at // PAGE]][at % PAGE] == hash(tuple(tokens[: at + 1]))

    def _generate(self, leader):
        followers, leader.followers = leader.followers, []
        self.scheduler.fork(leader, followers, leader.prompt_length)
        self.live += followers
        for index, sequence in enumerate([leader, *followers]):
            sequence.tokens.append((hash(tuple(sequence.tokens)) + index) % 3)
            sequence.wanted += 1
            if sequence.made == sequence.request.max_tokens:
                self.remove(sequence)

    def finish(self, within=5000):
        for _ in range(within):
            self.step()
            if not self.live:
                return
        raise AssertionError("the scheduler makes no progress")


class RecurrentSimulation(Simulation):
    """A state is the list of the tokens that have passed through it."""

    pauses = False

    def __init__(self, states=25, **sizes):
        self.states = [None] * states
        super().__init__(**sizes)

    def _parts(self, pages, idle_limit):
        pool = StatePool(PAGE, pages, idle_limit, len(self.states), self._copy_state)
        return pool, RecurrentScheduler

    def _copy_state(self, source, target):
        self.states[target] = self.states[source]

    def _write(self, tokens, chunk, spoilt):
        super()._write(tokens, chunk, spoilt)
        before = self.states[chunk.state] if chunk.start else []
        self.states[chunk.state] = None if spoilt else [*before, *chunk.tokens]

    def _read(self, tokens, chunk):
        super()._read(tokens, chunk)
        assert self.states[chunk.state] == tokens[: chunk.start + len(chunk.tokens)]


class WindowSimulation(Simulation):
    """Each tile of a page has KV of its own. Three of them belong to window layers."""

    def __init__(self, window, lasting=1, **sizes):
        self._window, self._lasting = window, lasting
        super().__init__(**sizes)

    def _parts(self, pages, idle_limit):
        self._places = places = [[0] * 4 * pages for _ in range(self._lasting + 3)]
        tiling = WindowTiling(self._window, pages * len(places), places[:-3], places[-3:])
        return WindowPool(PAGE, 4 * pages, idle_limit, tiling, self.tokens), WindowScheduler

    def _copy(self, source, target):
        for places in self._places:
            self.kv[places[target]] = list(self.kv[places[source]])

    def _write(self, tokens, chunk, spoilt):
        for at in range(chunk.start, chunk.start + len(chunk.tokens)):
            digest = None if spoilt else hash(tuple(tokens[: at + 1]))
            for layer, places in enumerate(self._places):
                slots = self.kv.setdefault(places[chunk.pages[at // PAGE]], [None] * PAGE)
                slots[at % PAGE] = layer, digest

    def _read(self, tokens, chunk):
        """Of a page's earlier tokens, its last one tells enough."""
        end, first = chunk.start + len(chunk.tokens), max(chunk.start - self._window + 1, 0)
        for at in {*range(PAGE - 1, end, PAGE), *range(first, end)}:
            digest = hash(tuple(tokens[: at + 1]))
            for layer, places in enumerate(self._places[: None if at >= first else -3]):
                assert self.kv[places[chunk.pages[at // PAGE]]][at % PAGE] == (layer, digest)
