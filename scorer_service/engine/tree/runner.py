"""Runs jobs on the prefix tree, a chunk at a time."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from scorer_service.engine.device import forward_pass
from scorer_service.engine.head import fill_reads
from scorer_service.engine.job import Job
from scorer_service.engine.tree.chunk import Chunk, plan_tokens
from scorer_service.engine.tree.decoder import Decoder
from scorer_service.engine.tree.memory import Memory
from scorer_service.engine.tree.prefix_tree import Node, PrefixTree


class TreeRunner:
    def __init__(self, decoder: Decoder, cache_bytes: int) -> None:
        self.decoder = decoder
        self.tree = PrefixTree(cache_bytes)
        self._read_nodes: dict[Job, deque[Node]] = {}

    def admit(self, job: Job) -> None:
        nodes = self._read_nodes[job] = deque()
        nodes.extend(self.tree.insert(job))
        needed: set[Node] = set()
        for node in nodes:
            needed.update(itertools.takewhile(lambda above: above not in needed, node.lineage()))
        cached = job.trace.cached_tokens = sum(node.computed for node in needed)
        job.trace.cache_hit = cached >= len(job.prompts[0].shared) > 0

    def remaining_tokens(self, job: Job) -> int:
        return self.tree.remaining[job]

    def run(self, shares: Mapping[Job, int]) -> None:
        lengths: dict[Node, int] = {}
        planned = {job: plan_tokens(self._unread(job), n, lengths) for job, n in shares.items()}
        if not lengths:
            return
        chunk = Chunk(lengths)
        with forward_pass():
            hidden, keys_values = self.decoder(chunk)
            # A NaN must not reach the cache, where it would fail later requests too.
            if not keys_values[-1].sum(dtype=torch.float32).isfinite():
                raise FloatingPointError("a key or value is not finite")
            pieces = {
                node: keys_values[:, :, :, segment.start : segment.stop].clone()
                for node, segment in chunk.segments.items()
                if segment.keep
            }
            self._read(chunk, hidden)

        # Nothing below can fail, so a chunk takes effect whole or not at all.
        for node, piece in pieces.items():
            node.memory = Memory([*node.memory.pieces, piece], chunk.segments[node].recurrent)
        for node, length in lengths.items():
            self.tree.advance(node, length)
        for segment in chunk.reading:
            self.tree.release(segment.node)
        for job, tokens in planned.items():
            job.trace.computed_tokens += tokens

    def release(self, job: Job) -> None:
        for node in self._unread(job):
            self.tree.release(node)
        del self._read_nodes[job], self.tree.remaining[job]

    def drop_cache(self) -> None:
        self.tree.evict(0)

    def _unread(self, job: Job) -> Iterator[Node]:
        nodes = self._read_nodes[job]
        while nodes and nodes[0].read is None:
            nodes.popleft()
        return (node for node in nodes if node.read is not None)

    def _read(self, chunk: Chunk, hidden: Tensor) -> None:
        reads = [segment.node.read for segment in chunk.reading if segment.node.read]
        if reads:
            wanted = [(row, token) for row, read in enumerate(reads) for token in read.next_tokens]
            rows, tokens = torch.tensor(wanted, device=hidden.device).unbind(1)
            fill_reads(reads, self.decoder.head.log_probs(hidden, rows, tokens), hidden)
