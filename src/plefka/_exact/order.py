"""The search for an elimination order, which determines the cost of variable elimination.

Existing libraries are not suitable. The heuristics in networkx ignore the numbers of states and
cannot stop at a cost limit, and opt_einsum and cotengra search over pairs of tensors rather than
variables. On a lattice, every greedy rule is also worse than a plain sweep across the graph. So
this module tries greedy orders, sweeps, and combinations of the two.
"""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Iterable, Sequence

Neighbours = dict[int, set[int]]

# For a large graph, a subgraph of this size is tried first, so that a hopeless case fails quickly.
_SAMPLE = 1000
# One try takes as long as summing over `_ENTRIES_PER_VISIT` entries for each variable.
_MAX_TRIES, _ENTRIES_PER_VISIT = 500, 2000


class _Partial:
    """A graph from which some variables have been eliminated, with their order and cost."""

    def __init__(self, graph: Neighbours, counts: Sequence[int], limit: float) -> None:
        self.graph = {v: set(others) for v, others in graph.items()}
        self.counts, self.limit, self.cost = counts, limit, 0
        self.order: list[int] = []

    def size(self, v: int) -> float:
        """Return the number of table entries that eliminating `v` would visit."""
        others = self.graph[v]
        if len(others) > 40:
            return math.inf
        return self.counts[v] * math.prod(map(self.counts.__getitem__, others))

    def remove(self, v: int) -> bool:
        """Eliminate `v` and return True, or return False if the cost would reach the limit."""
        if (cost := self.cost + self.size(v)) >= self.limit:
            return False
        others, self.cost = self.graph.pop(v), int(cost)
        for u in others:
            self.graph[u] |= others
            self.graph[u] -= {u, v}
        self.order.append(v)
        return True

    def greedy(self, noise: dict[int, float], most: float) -> None:
        """Repeatedly eliminate the variable that adds the fewest edges (the min-fill rule).

        Variables whose table would exceed `most` entries are not eliminated. `noise` multiplies the
        score of each variable, so that each try gives a different order.
        """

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
        """Eliminate the remaining variables breadth first, from a far end of each component."""
        for seed in rng.sample([*self.graph], len(self.graph)):
            if seed in self.graph:
                far = _breadth_first(self.graph, [_breadth_first(self.graph, [seed])[-1]])
                if not all(map(self.remove, far)):
                    return


def find_order(graph: Neighbours, counts: Sequence[int], limit: float) -> list[int] | None:
    """Return the cheapest order found, or None if each would visit at least `limit` entries."""
    if sum(map(len, graph.values())) > 2 * math.log2(limit) * len(graph):
        return None  # The width of any order is at least half the graph's mean degree.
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
        # This many tries would take as long as the elimination itself.
        affordable = limit / (_ENTRIES_PER_VISIT * len(graph) + 1)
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
