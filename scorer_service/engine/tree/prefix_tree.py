"""A radix tree of the prompts in flight. The nodes that outlive them are the prefix cache."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from scorer_service.engine.contract import TokenIds, common_length
from scorer_service.engine.job import Job, Lookup
from scorer_service.engine.tree.memory import Memory

# Python's own cost of a node and of a token id, so that the bound holds for uncomputed nodes too.
NODE_BYTES = 1024
TOKEN_BYTES = 40


@dataclass(eq=False, repr=False)
class Node:
    parent: "Node | None"
    # Under the parent: the first token; a depth or a namespace, for a node without tokens; or an
    # object that no token equals, where the node belongs to one prompt alone.
    key: Hashable
    depth: int = 0  # The layers that its tokens pass through.
    position: int = 0
    tokens: TokenIds = ()
    children: dict[Hashable, "Node"] = field(default_factory=dict)
    # `memory` covers exactly the first `computed` tokens.
    computed: int = 0
    memory: Memory = field(default_factory=Memory)
    lookup: Lookup | None = None  # Taken at the last token.
    owner: Job | None = None
    # For each job that needs this node: its children that the job needs, plus its lookup here.
    holds: Counter[Job] = field(default_factory=Counter)
    reusable: bool = False

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def above(self) -> "Node | None":
        """The nearest ancestor that has tokens."""
        parent = self.parent
        return parent if parent is None or parent.tokens else parent.above

    def lineage(self) -> Iterator["Node"]:
        """This node and its ancestors, upwards, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def add_child(self, key: Hashable, tokens: TokenIds) -> "Node":
        child = self.children[key] = Node(self, key, self.depth, self.end, tokens)
        return child

    def compartment(self, key: Hashable) -> "Node":
        """A child without tokens. What lies below it is shared with nothing outside it."""
        return self.children.get(key) or self.add_child(key, ())


class PrefixTree:
    def __init__(self, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes
        self.cached_bytes = 0
        self.remaining = Counter[Job]()  # The uncomputed tokens of the nodes that each job holds.
        self._root = Node(None, None)
        # Nodes that no lookup waits for, least recently used first. A node goes idle no earlier
        # than its children, so the first is always a leaf.
        self._idle: dict[Node, int] = {}

    def insert(self, job: Job, layers: int) -> Iterator[Node]:
        """Add a job's prompts and label prefixes, and yield the node of each lookup."""
        ends: dict[Hashable, Node] = {}  # A split leaves a node its end, so these stay true.
        # In sorted order each branch finishes, and is freed, before the next begins.
        pairs = zip(job.prompts, job.lookups, strict=True)
        for prompt, lookups in sorted(pairs, key=lambda pair: (pair[0].shared, pair[0].own)):
            depth = layers if prompt.labels else max(tap.layer for tap in prompt.taps)
            # Hidden states are not stored, so the tokens whose states are wanted are never shared.
            shareable = min([prompt.length - 1, *(tap.start for tap in lookups[()].taps)])
            reusable = min(len(prompt.shared), shareable)
            if (known := (id(prompt.shared), reusable, prompt.public, depth)) not in ends:
                top = self._root.compartment(depth)
                top.depth = depth
                opening = self._add_reusable(top, prompt.shared[: min(prompt.public, reusable)])
                private = opening.compartment(job.namespace)
                ends[known] = self._add_reusable(private, prompt.shared[opening.end : reusable])
            rest = prompt.shared[reusable:] + prompt.own
            node = self._descend(ends[known], rest[: shareable - reusable])
            rest = rest[node.end - reusable :]
            key = object() if prompt.taps or rest[0] in node.children else rest[0]
            by_prefix: dict[TokenIds, Node] = {(): node.add_child(key, rest)}
            for prefix, lookup in lookups.items():
                if prefix:
                    by_prefix[prefix] = by_prefix[prefix[:-1]].add_child(object(), prefix[-1:])
                by_prefix[prefix].lookup, by_prefix[prefix].owner = lookup, job
                self._hold(by_prefix[prefix], job)
                yield by_prefix[prefix]

    def advance(self, node: Node, tokens: int) -> None:
        node.computed += tokens
        for job in node.holds:
            self.remaining[job] -= tokens

    def release(self, target: Node) -> None:
        """Give up a lookup, filled or not. What only it needed is freed or becomes cache."""
        job, target.lookup, target.owner = target.owner, None, None
        assert job is not None
        for node in target.lineage():
            node.holds[job] -= 1
            if node.holds[job]:
                break
            del node.holds[job]
            self.remaining[job] -= node.uncomputed
            if node.holds:
                continue
            nbytes = _nbytes(node)
            if node.reusable and (node.computed or node.children) and nbytes <= self.cache_bytes:
                self._idle[node] = nbytes
                self.cached_bytes += nbytes
            else:
                self._remove(node)
        self.evict(self.cache_bytes)

    def evict(self, down_to_bytes: int) -> None:
        while self.cached_bytes > down_to_bytes:
            self._remove(next(iter(self._idle)))

    def _remove(self, subtree: Node) -> None:
        assert subtree.parent is not None
        del subtree.parent.children[subtree.key]
        doomed = [subtree]
        while doomed:
            node = doomed.pop()
            self.cached_bytes -= self._idle.pop(node, 0)
            doomed.extend(node.children.values())
            # Parents and children form cycles; tensors must not wait for the collector.
            node.children.clear()
            node.memory = Memory()

    def _hold(self, target: Node, job: Job) -> None:
        for node in target.lineage():
            node.holds[job] += 1
            if node.holds[job] > 1:
                break
            self.remaining[job] += node.uncomputed
            self.cached_bytes -= self._idle.pop(node, 0)

    def _add_reusable(self, top: Node, tokens: TokenIds) -> Node:
        node = self._descend(top, tokens)
        if rest := tokens[node.end - top.end :]:
            node = node.add_child(rest[0], rest)
        for ancestor in node.lineage() if tokens else ():
            ancestor.reusable = self.cache_bytes > 0
        return node

    def _descend(self, node: Node, tokens: TokenIds) -> Node:
        """Follow the tokens as far as the tree has them, splitting where the match ends."""
        at = 0
        while at < len(tokens) and (child := node.children.get(tokens[at])):
            shared = common_length(child.tokens, tokens[at : at + len(child.tokens)])
            node = child if shared == len(child.tokens) else self._split(child, shared)
            at += shared
        return node

    def _split(self, node: Node, length: int) -> Node:
        """Put the first tokens in a new parent. The node keeps its end, and so its lookup."""
        assert node.parent is not None
        front: Memory | None
        uncomputed = node.uncomputed
        front, back, computed = node.memory, Memory(), node.computed
        if node.computed > length:
            try:
                front, back = node.memory.split(length)
            except MemoryError:  # No room for the copies, so both parts are computed again.
                front, node.computed = None, 0
            computed = 0 if front is None else length
        upper = node.parent.add_child(node.key, node.tokens[:length])
        upper.computed, upper.memory = computed, front or Memory()
        upper.holds, upper.reusable = Counter(node.holds.keys()), node.reusable

        node.parent, node.key = upper, node.tokens[length]
        node.position, node.tokens = upper.end, node.tokens[length:]
        node.computed, node.memory = max(node.computed - length, 0), back
        upper.children[node.key] = node
        for job in node.holds:
            self.remaining[job] += upper.uncomputed + node.uncomputed - uncomputed
        if node in self._idle:
            self.cached_bytes -= self._idle[node]
            self._idle[node] = _nbytes(node)
            self.cached_bytes += self._idle[node]
        return upper


def _nbytes(node: Node) -> int:
    return node.memory.nbytes + NODE_BYTES + TOKEN_BYTES * len(node.tokens)
