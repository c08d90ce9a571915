"""The scheduler on a real tree. The model is wrapped to watch, hold and fail chunks."""

import asyncio
import random
import threading
import time

import pytest
import torch

from scorer_service.engine import scheduler
from scorer_service.engine.contract import Prompt, Trace
from scorer_service.engine.tree.memory import Memory
from scorer_service.engine.tree.prefix_tree import Node
from scorer_service.errors import ScorerError
from tests.tiny_models import reference_runner, run_job, tiny_model, tree_runner, with_scheduler

POISON = 63


class Watched:
    def __init__(self, model):
        self.model = model
        self.most_lookups = model.most_lookups
        self.chunks = []
        self.entered = threading.Semaphore(0)
        self.passes = None
        self.before = lambda chunk: None

    def __call__(self, chunk):
        self.chunks.append(chunk.token_ids)
        if self.passes:
            self.entered.release()
            assert self.passes.acquire(timeout=30)
        self.before(chunk)
        return self.model(chunk)

    async def hold(self, work):
        """Start the work, and return once its first chunk is on the device."""
        self.passes = threading.Semaphore(0)
        task = asyncio.ensure_future(work)
        assert await asyncio.to_thread(self.entered.acquire, timeout=30)
        return task

    async def resume(self):
        await asyncio.sleep(0.01)  # Lets new tasks reach the queue.
        self.passes.release(10_000)

    @property
    def sizes(self):
        return list(map(len, self.chunks))


@pytest.fixture(params=["llama", "qwen3.5"])
def tiny(request):
    return tiny_model(request.param)


@pytest.fixture
def runner(tiny):
    runner = tree_runner(tiny)
    runner.model = Watched(runner.model)
    return runner


def prompt(first, length, question=(1, 2, 3)):
    state = (first, *random.Random(first).choices(range(POISON), k=length - 1))
    return [Prompt(state, question, ((1,), (2,)))]


def expected(tiny, prompts):
    return pytest.approx(run_job(reference_runner(tiny), prompts)[0].log_probs, abs=1e-4)


def test_a_medium_request_does_not_wait_out_a_long_one_among_short_ones(runner):
    async def scenario(engine):
        long = await runner.model.hold(engine.score(prompt(1, 2000), ""))
        medium = asyncio.ensure_future(engine.score(prompt(2, 61), ""))
        short = []

        def keep_short_ones_coming(chunk):
            while not medium.done() and sum(not call.done() for call in short) < 8:
                asking = engine.score(prompt(3, 9), str(len(short)))
                short.append(asyncio.run_coroutine_threadsafe(asking, medium.get_loop()))

        runner.model.before = keep_short_ones_coming
        await runner.model.resume()
        await medium
        chunks = len(runner.model.chunks)
        await asyncio.gather(long, *map(asyncio.wrap_future, short))
        return chunks

    assert with_scheduler(runner, scenario) < 30  # The long one alone takes more.


def test_waiting_requests_merge_into_one_tree(runner, tiny):
    requests = [prompt(2, 10, (4,)), prompt(2, 10, (5,)), prompt(3, 10, (4,))]

    async def scenario(engine):
        first = await runner.model.hold(engine.score(prompt(1, 5), ""))
        waiting = asyncio.gather(*(engine.score(prompts, "") for prompts in requests))
        await runner.model.resume()
        await first
        return await waiting

    results = with_scheduler(runner, scenario)
    assert runner.model.sizes == [8, 10 + 1 + 1 + 11]
    assert [r[0].log_probs for r in results] == [expected(tiny, p) for p in requests]


def test_a_short_request_waits_for_one_chunk_of_a_long_one(runner):
    short = prompt(2, 10)

    async def scenario(engine):
        long = await runner.model.hold(engine.score(prompt(1, 2000), ""))
        quick = asyncio.ensure_future(engine.score(short, ""))
        await runner.model.resume()
        await asyncio.gather(long, quick)

    with_scheduler(runner, scenario)
    assert runner.model.chunks[1][-13:] == list(short[0].token_ids)
    assert max(runner.model.sizes) <= 64


def test_cancelled_work_stops_at_the_next_chunk_and_spares_the_rest(runner, tiny):
    async def scenario(engine):
        running = await runner.model.hold(engine.score(prompt(1, 2000), ""))
        queued = [asyncio.ensure_future(engine.score(prompt(i, 500), "")) for i in range(3, 23)]
        kept = asyncio.ensure_future(engine.score(prompt(2, 10), ""))
        await asyncio.sleep(0)
        for task in (running, *queued):
            task.cancel()
        await runner.model.resume()
        return await kept

    assert with_scheduler(runner, scenario)[0].log_probs == expected(tiny, prompt(2, 10))
    assert runner.model.sizes[1:] == [13]


def test_a_state_is_cached_for_its_own_namespace_only(runner):
    async def scenario(engine):
        await engine.score(prompt(1, 40), "ann")
        await engine.score(prompt(1, 40, (9, 9)), "ann")
        await engine.score(prompt(1, 40, (9, 9)), "bob")

    with_scheduler(runner, scenario)
    assert runner.model.sizes == [43, 2, 42]


def test_the_cache_drops_the_least_recently_used_state(runner):
    run_job(runner, prompt(1, 40))
    runner.tree.cache_bytes = int(runner.tree.cached_bytes * 2.5)
    for first in (2, 1, 3, 1, 2):
        run_job(runner, prompt(first, 40))
    assert runner.model.sizes == [43, 43, 3, 43, 3, 43]


def test_a_state_too_large_to_cache_evicts_nothing(runner):
    run_job(runner, prompt(1, 40))
    runner.tree.cache_bytes = runner.tree.cached_bytes * 2
    for first, length in ((2, 400), (1, 40)):
        run_job(runner, prompt(first, length))
    assert runner.model.sizes == [43, 403, 3]


def full_above(limit, error):
    def before(chunk):
        if len(chunk.token_ids) > limit:
            raise error

    return before


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_out_of_memory_drops_the_cache_and_retries_in_smaller_chunks(runner, tiny, error):
    async def scenario(engine):
        await engine.score(prompt(1, 10), "")
        runner.model.before = full_above(20, error)
        readings = await engine.score(prompt(2, 100), "")
        await engine.score(prompt(1, 10), "")
        return readings

    assert with_scheduler(runner, scenario)[0].log_probs == expected(tiny, prompt(2, 100))
    assert runner.model.sizes[-1] == 13


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("memory", "OUT_OF_MEMORY"), ("error", "ENGINE_FAILURE"), ("nan", "ENGINE_FAILURE")],
)
def test_a_fault_fails_only_its_own_request(runner, tiny, fault, reason):
    def before(chunk):
        if POISON in chunk.token_ids and fault != "nan":
            raise torch.OutOfMemoryError if fault == "memory" else ValueError

    runner.model.before = before
    if fault == "nan":
        embeddings = runner.model.model._model.get_input_embeddings()
        embeddings.weight = torch.nn.Parameter(embeddings.weight.clone(), requires_grad=False)
        embeddings.weight[POISON] = torch.nan

    async def scenario(engine):
        first = await runner.model.hold(engine.score(prompt(1, 5), ""))
        batch = [engine.score(prompt(first, 10), "") for first in (POISON, 2)]
        results = asyncio.gather(first, *batch, return_exceptions=True)
        await runner.model.resume()
        return *await results, await engine.score(prompt(2, 10), "")

    _, failed, neighbour, later = with_scheduler(runner, scenario)
    assert isinstance(failed, ScorerError)
    assert failed.reason == reason
    assert [neighbour[0].log_probs, later[0].log_probs] == [expected(tiny, prompt(2, 10))] * 2


def test_no_room_to_split_a_cached_state_means_computing_it_again(runner, tiny, monkeypatch):
    def split(memory, tokens):
        raise MemoryError

    run_job(runner, prompt(1, 40))
    monkeypatch.setattr(Memory, "split", split)
    for length in (20, 40):
        assert run_job(runner, prompt(1, length))[0].log_probs == expected(tiny, prompt(1, length))


def test_the_thread_outlives_a_fault_outside_the_forward_pass(runner, tiny):
    async def scenario(engine):
        with pytest.raises(ScorerError):
            await engine.score([Prompt((), (), ((1,),))], "")
        return await engine.score(prompt(1, 5), "")

    assert with_scheduler(runner, scenario)[0].log_probs == expected(tiny, prompt(1, 5))


def test_bookkeeping_is_linear_in_questions_that_extend_one_another(monkeypatch):
    """Counts steps up the tree, which a clock would measure too noisily."""
    steps, lineage = [], Node.lineage
    monkeypatch.setattr(Node, "lineage", lambda node: (steps.append(0) or n for n in lineage(node)))

    def steps_for(questions):
        steps.clear()
        labels = tuple(divmod(number, 8) for number in range(64))
        prompts = [Prompt((1,), (2, 3) * count + (4,), labels) for count in range(questions)]
        run_job(tree_runner(tiny_model("llama")), prompts)
        return len(steps)

    assert steps_for(128) < 5 * steps_for(32)


def test_bulk_work_yields_to_a_single_request(runner):
    single = prompt(2, 100)

    async def scenario(engine):
        def bulk(first):
            return engine.score(prompt(first, 10), "", Trace(bulk=True))

        waiting = [
            await runner.model.hold(bulk(1)),
            *map(asyncio.ensure_future, map(bulk, range(3, 40))),
        ]
        waiting.append(asyncio.ensure_future(engine.score(single, "")))
        await runner.model.resume()
        await asyncio.gather(*waiting)

    with_scheduler(runner, scenario)
    assert runner.model.chunks[1] + runner.model.chunks[2] == list(single[0].token_ids)


def test_a_pinned_opening_serves_every_namespace_and_outlasts_the_cache(runner):
    runner.pin(opening := tuple(range(30)))
    for namespace in ("ann", "bob"):
        runner.drop_cache()
        run_job(runner, [Prompt((*opening, 5, 6), (7,), ((1,),), public=30)], namespace=namespace)
    assert runner.model.sizes == [30, 3, 3]


def test_chunks_stay_as_small_as_what_fitted(runner):
    runner.model.before = full_above(20, torch.OutOfMemoryError())

    async def scenario(engine):
        for _ in range(3):
            await asyncio.gather(*(engine.score(prompt(i, 10), str(i)) for i in range(1, 40)))

    with_scheduler(runner, scenario)
    assert 1 <= sum(size > 20 for size in runner.model.sizes) <= 2


def test_a_keys_long_bulk_job_does_not_wait_out_anothers_short_ones(runner):
    async def scenario(engine):
        def bulk(key, first, length):
            return engine.score(prompt(first, length), key, Trace(bulk=True))

        first = await runner.model.hold(bulk("ann", 1, 10))
        short = [asyncio.ensure_future(bulk("ann", 1 + i % 50, 20 + i // 50)) for i in range(400)]
        long = asyncio.ensure_future(bulk("bob", 60, 250))
        runner.model.before = lambda chunk: time.sleep(0.03)
        await runner.model.resume()
        await long
        for task in (first, *short):
            task.cancel()
        return len(runner.model.chunks)

    assert with_scheduler(runner, scenario) <= 12  # It takes four alone.


def test_chunks_grow_back_once_the_memory_is_free(runner, monkeypatch):
    monkeypatch.setattr(scheduler, "SHORTEST_REGROW_S", 0.05)

    async def scenario(engine):
        runner.model.before = full_above(20, torch.OutOfMemoryError())
        await engine.score(prompt(1, 30), "")
        runner.model.before = lambda chunk: None
        await asyncio.sleep(1)
        await engine.score(prompt(2, 60), "")

    with_scheduler(runner, scenario)
    assert runner.model.sizes[-1] == 63
