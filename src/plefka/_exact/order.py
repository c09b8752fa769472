"""The order in which variables are summed out, which decides the cost.

networkx's heuristics know nothing of numbers of states and cannot give up at a limit, and
opt_einsum's and cotengra's search over pairs of tensors. On a lattice all greedy rules also lose to
a plain sweep, so this tries both, and their mixture.
"""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Iterable, Sequence

Neighbours = dict[int, set[int]]

_SAMPLE = 1000  # variables of a large graph that are tried first, so that a refusal is quick
_MAX_TRIES, _ENTRIES_A_VISIT = 500, 2000  # a try takes as long as so many entries for each variable


class _Partial:
    """A graph from which some variables have gone."""

    def __init__(self, graph: Neighbours, counts: Sequence[int], limit: float) -> None:
        self.graph = {v: set(others) for v, others in graph.items()}
        self.counts, self.limit, self.cost = counts, limit, 0
        self.order: list[int] = []

    def size(self, v: int) -> float:
        """The entries of the table that summing v out would visit."""
        others = self.graph[v]
        if len(others) > 40:
            return math.inf
        return self.counts[v] * math.prod(map(self.counts.__getitem__, others))

    def remove(self, v: int) -> bool:
        """Sum v out, unless that passes the limit."""
        if (cost := self.cost + self.size(v)) >= self.limit:
            return False
        others, self.cost = self.graph.pop(v), int(cost)
        for u in others:
            self.graph[u] |= others
            self.graph[u] -= {u, v}
        self.order.append(v)
        return True

    def greedy(self, noise: dict[int, float], most: float) -> None:
        """Remove what adds the fewest edges, while its table has at most so many entries."""

        def score(v: int) -> float:
            others, size = self.graph[v], self.size(v)
            if size > most:
                return math.inf
            absent = len(others) * (len(others) - 1) - sum(
                len(others & self.graph[u]) for u in others
            )
            return (absent + math.log2(size) / 8) * noise[v]

        scores = {v: score(v) for v in self.graph}
        heap = sorted((x, v) for v, x in scores.items())
        while heap:
            x, v = heapq.heappop(heap)
            if v not in self.graph or x != scores[v]:
                continue
            others = self.graph[v]
            fills = x < math.inf and any(len(others - self.graph[u]) > 1 for u in others)
            if x == math.inf or not self.remove(v):
                return
            beyond = set().union(*map(self.graph.__getitem__, others if fills else ()))
            for u in others | {u for u in beyond if len(self.graph[u] & others) > 1}:
                scores[u] = score(u)
                heapq.heappush(heap, (scores[u], u))

    def sweep(self, rng: random.Random) -> None:
        """Remove the rest front by front, from a far end of each component."""
        for seed in rng.sample([*self.graph], len(self.graph)):
            if seed in self.graph:
                far = _breadth_first(self.graph, [_breadth_first(self.graph, [seed])[-1]])
                if not all(map(self.remove, far)):
                    return


def find_order(graph: Neighbours, counts: Sequence[int], limit: float) -> list[int] | None:
    """The cheapest order found; None if all would visit `limit` entries or more."""
    if sum(map(len, graph.values())) > 2 * math.log2(limit) * len(graph):
        return None  # no order of a graph is narrower than half its mean degree
    if len(graph) > _SAMPLE:
        part = set(_breadth_first(graph, graph)[:_SAMPLE])
        if find_order({v: graph[v] & part for v in part}, counts, limit) is None:
            return None
    rng, best = random.Random(0), None
    for attempt in range(_MAX_TRIES):
        run = _Partial(graph, counts, limit)
        noise = {v: 1 + (attempt > 0) * rng.random() * (0.3, 1, 3)[attempt % 3] for v in graph}
        run.greedy(noise, limit if attempt % 2 == 0 else (0, 2**5, 2**7, 2**9)[attempt // 2 % 4])
        run.sweep(rng)
        if not run.graph:
            best, limit = run.order, run.cost
        affordable = limit / (_ENTRIES_A_VISIT * len(graph) + 1)  # in the time of the sum itself
        if attempt + 1 > min(affordable, 8 + affordable / 15) or (not best and attempt > 2):
            break
    return best


def _breadth_first(graph: Neighbours, seeds: Iterable[int]) -> list[int]:
    seen: dict[int, None] = {}
    for seed in itertools.filterfalse(seen.__contains__, seeds):
        seen[seed], waiting = None, deque([seed])
        while waiting:
            new = sorted(u for u in graph[waiting.popleft()] if u not in seen)
            seen |= dict.fromkeys(new)
            waiting += new
    return [*seen]
