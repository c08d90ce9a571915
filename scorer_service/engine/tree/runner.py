"""Runs jobs on the prefix tree, a chunk at a time."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from scorer_service.engine.contract import Prompt, Tap, TokenIds, Vector
from scorer_service.engine.device import forward_pass
from scorer_service.engine.job import Job, Lookup
from scorer_service.engine.tree.chunk import Chunk, plan_tokens
from scorer_service.engine.tree.chunk_size import ChunkSize
from scorer_service.engine.tree.memory import Memory
from scorer_service.engine.tree.prefix_tree import Node, PrefixTree


class ChunkResult(NamedTuple):
    pieces: list[Tensor]  # For each kept segment.
    log_probs: dict[Lookup, dict[int, float]]
    pooled: dict[tuple[Lookup, Tap], Vector]  # This chunk's part of each mean.


class ChunkModel(Protocol):
    layers: int
    most_lookups: int  # In one chunk. Each holds the logits of the whole vocabulary.
    activation_bytes: int  # About the most that a layer holds for each token while it runs.

    def __call__(self, chunk: Chunk) -> ChunkResult:
        """Also fills in the kept segments' carries. Raises on a value that is not finite."""


class TreeRunner:
    def __init__(self, model: ChunkModel, cache_bytes: int, chunk_bytes: float = math.inf) -> None:
        self.model = model
        self.layers = model.layers
        self.tree = PrefixTree(cache_bytes)
        self.chunk_size = ChunkSize(chunk_bytes, model.most_lookups, model.activation_bytes)
        self._targets: dict[Job, deque[Node]] = {}

    def admit(self, job: Job) -> None:
        nodes = self._targets[job] = deque()
        nodes.extend(self.tree.insert(job, self.layers))
        needed: set[Node] = set()
        for node in nodes:
            needed.update(itertools.takewhile(lambda above: above not in needed, node.lineage()))
        cached = sum(node.computed for node in needed)
        job.trace.cached_tokens += cached
        job.trace.cache_hit = cached >= len(job.prompts[0].shared) > 0

    def pin(self, opening: TokenIds, known: Memory | None = None) -> Memory:
        """Compute it now, for all namespaces. A job that never ends keeps it from eviction.

        `known` is what this returned for the same model, and serves only in an empty tree.
        """
        self.admit(job := Job([Prompt(opening, (0,), ((0,),), public=len(opening))], ""))
        nodes = [node for node in self._targets[job][0].lineage() if node.tokens][:0:-1]
        if known:
            nodes[0].memory = known
            self.tree.advance(nodes[0], len(opening))
            self.chunk_size.measure(known)
        else:
            self.run({job: self.remaining_tokens(job) - 1})
        pieces = [piece for node in nodes for piece in node.memory.pieces]
        return Memory(pieces, nodes[-1].memory.carries)

    def remaining_tokens(self, job: Job) -> int:
        return self.tree.remaining[job]

    def run(self, shares: Mapping[Job, int]) -> None:
        lengths: dict[Node, int] = {}
        planned = {job: plan_tokens(self._open(job), n, lengths) for job, n in shares.items()}
        # Job after job, so that however many chunks this takes, few jobs are left half done.
        for depth in sorted({node.depth for node in lengths}):
            left = {node: n for node, n in lengths.items() if node.depth == depth}
            while left:
                self._run_chunk(self.chunk_size.take_chunk(left))
        for job, tokens in planned.items():
            job.trace.computed_tokens += tokens

    def release(self, job: Job) -> None:
        for node in self._open(job):
            self.tree.release(node)
        del self._targets[job], self.tree.remaining[job]

    def drop_cache(self) -> None:
        self.tree.evict(0)

    def _open(self, job: Job) -> Iterator[Node]:
        nodes = self._targets[job]
        while nodes and nodes[0].lookup is None:
            nodes.popleft()
        return (node for node in nodes if node.lookup is not None)

    def _run_chunk(self, chunk: Chunk) -> None:
        with forward_pass():
            result = self.model(chunk)
        # Nothing below can fail, so a chunk takes effect whole or not at all.
        for segment, piece in zip(chunk.kept, result.pieces, strict=True):
            segment.node.memory = Memory([*segment.node.memory.pieces, piece], segment.carries)
        if chunk.kept:
            self.chunk_size.measure(chunk.kept[0].node.memory)
        for lookup, log_probs in result.log_probs.items():
            lookup.log_probs = log_probs
        for (lookup, tap), part in result.pooled.items():
            lookup.pooled[tap] = part + lookup.pooled.get(tap, 0)
        for node, segment in chunk.segments.items():
            self.tree.advance(node, segment.length)
        for segment in chunk.finishing:
            self.tree.release(segment.node)
