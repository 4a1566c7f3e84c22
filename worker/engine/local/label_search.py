"""Finds the likeliest of a request's labels, in the tree that their tokens make.

A score is a sum of log-probabilities, so it only falls along a label. Once a whole label is ahead
of a node, nothing below that node can win. Going on from the best node first therefore finds the
label that scoring all would find, and computes no node that has a lower score than that label.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from heapq import heappop, heappush

from blockq.worker.engine.local.labels import LabelTokens
from blockq.worker.engine.local.sequences import LocalTask, TaskSequence
from blockq.worker.scheduling.memory.prefixes import common_length

# Where the model cannot tell long or many labels apart, a token for each step would take too long.
_DEPTH_SHARE = 0.5  # of its depth, by which a branch may go on at once
_WIDTH_SHARE = 0.25  # of the branches so far, that may run at once


class Forking(Enum):
    """Where an engine can start a sequence from another's work."""

    ANYWHERE = auto()
    AT_THE_END = auto()  # a recurrent state cannot go back
    AFTER_THE_HEAD = auto()  # the sequences of a padded batch all start together


@dataclass(order=True, slots=True)
class Node:
    """The labels that begin with the same tokens. The best node is the least one."""

    loss: float  # minus the score of those tokens
    labels: list[int]  # their places in the request, in order, so that the first wins a tie
    depth: int  # how many tokens those are


class LabelSearch:
    def __init__(self, labels: list[LabelTokens], forking: Forking, *, scores_all: bool) -> None:
        self.labels = labels
        self.branches: list[Branch] = []  # that run
        self.begun = False
        self._forking, self._scores_all = forking, scores_all
        self._scores: dict[int, float] = {}
        self._best = Node(math.inf, [], 0)  # of the whole labels
        self._frontier: list[Node] = []  # a heap
        self._forked = 0

    @property
    def best(self) -> LabelTokens:
        return self.labels[self._best.labels[0]]

    @property
    def scores(self) -> dict[str, float] | None:
        if not self._scores_all:
            return None
        return {label.text: self._scores[place] for place, label in enumerate(self.labels)}

    def begin(self, task: LocalTask, head: list[int]) -> None:
        places = list(range(len(self.labels)))
        apart = self._forking is Forking.AFTER_THE_HEAD
        for labels in [[place] for place in places] if apart else [places]:
            root = Node(0.0, labels, 0)
            self.branches.append(Branch(task, head, self, root, self._run(root, math.inf)))
        self.begun = True

    def path(self, node: Node) -> list[int]:
        return self.labels[node.labels[0]].path[: node.depth]

    def edges(self, node: Node, depth: int) -> dict[int, list[int]]:
        """The tokens that its labels have at this depth, each with those labels."""
        edges: dict[int, list[int]] = {}
        for place in node.labels:
            edges.setdefault(self.labels[place].path[depth], []).append(place)
        return edges

    def expand(self, node: Node, logprobs: list[float]) -> list[Node]:
        """There is one for each of its `edges`. Returns the children that lead on."""
        children = []
        for labels, logprob in zip(self.edges(node, node.depth).values(), logprobs, strict=True):
            # Rounding can take the sum over a label's endings past 0.
            child = Node(node.loss - min(logprob, 0.0), labels, node.depth + 1)
            if child.depth < len(self.labels[labels[0]].path):
                children.append(child)
            else:
                self._best = min(self._best, child)
                self._scores |= dict.fromkeys(labels, 0.0 - child.loss)
        return list(filter(self._matters, children))

    def go_on(self, branch: "Branch", spare: int) -> list[tuple["Branch", int]]:
        """After a branch is done. It may be given more to do, which undoes that.

        Returns new branches, each with how many tokens it shares with this one. Each may take
        `spare` tokens in a step, even if the first of them may show that the others are needless.
        """
        for node in branch.children:
            heappush(self._frontier, node)
        self.branches.remove(branch)
        sparing = self._forking is Forking.ANYWHERE and not self._scores_all
        most = 1 + int(self._forked * _WIDTH_SHARE) if sparing else math.inf
        head, path = branch.tokens[: branch.head_length], branch.tokens[branch.head_length :]
        forks = []
        while self._frontier and len(self.branches) < most:
            if not self._matters(node := heappop(self._frontier)):
                self._frontier.clear()
                break
            rows = self._run(node, max(spare, node.depth * _DEPTH_SHARE) if sparing else math.inf)
            if branch.done and node in branch.children:
                branch.follow(node, rows)
                self.branches.append(branch)
            else:
                self.branches.append(fork := Branch(branch.task, head, self, node, rows))
                forks.append((fork, len(head) + common_length(path, self.path(node))))
                self._forked += 1
        return forks

    def _matters(self, node: Node) -> bool:
        return self._scores_all or node < self._best

    def _run(self, node: Node, most: float) -> int:
        """The number of nodes from this one on, up to the next at which labels part or end."""
        length, rows = len(self.labels[node.labels[0]].path), 1
        while rows + 1 <= most and (depth := node.depth + rows) < length:
            if len(self.edges(node, depth - 1)) > 1:
                break
            rows += 1
        return rows


class Branch(TaskSequence):
    """Wants the logits of a run of nodes, of which only the last may have several children."""

    def __init__(
        self, task: LocalTask, head: list[int], search: LabelSearch, node: Node, rows: int
    ) -> None:
        super().__init__(task, head)
        self.search = search
        self.follow(node, rows)

    def follow(self, node: Node, rows: int) -> None:
        path = self.search.labels[node.labels[0]].path
        self.tokens[self.head_length :] = path[: node.depth + rows - 1]
        self.wanted = self.head_length + node.depth - 1
        self.node = node  # whose logits come next
        self.children: list[Node] = []  # of the last one
        self.done = self.decoding = False

    def next_tokens(self, ahead: int) -> list[tuple[int, LabelTokens]]:
        """Those that it needs of the row `ahead` after the next, each with a label that has it."""
        edges = self.search.edges(self.node, self.node.depth + ahead)
        return [(token, self.search.labels[places[0]]) for token, places in edges.items()]

    def accept(self, logprobs: list[float]) -> None:
        children = self.search.expand(self.node, logprobs)
        self.wanted += 1
        if children and self.wanted < len(self.tokens):
            (self.node,) = children
        else:
            self.children, self.done = children, True
