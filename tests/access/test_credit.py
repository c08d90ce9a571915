import asyncio
import contextlib
import threading
import time

import grpc
import psycopg
import pytest

from scorer_service.access.ledger import Account, Charge
from scorer_service.access.store import Store
from scorer_service.errors import ScorerError
from scorer_service.settings import Settings
from tests.bodies import decisions, rpc, system_one
from tests.servers import bearer, eventually, failure, reason_and_field

SECRET = "a-secret-of-the-proxy"


def take(connection, step, charge, **options):
    account = Account(connection, charge.key_id, [charge.call_id])
    step(account, charge, **options)
    account.save()


@pytest.fixture
def cost(scripted):
    return scripted.evaluate(rpc()).usage.input_tokens


def send(service, key, *metadata):
    return service.stub.Evaluate.future(rpc(), metadata=(*bearer(key).items(), *metadata))


def test_credit_is_spent_to_the_last_token_and_can_be_topped_up(operator, store, start, cost):
    key = operator.add("--credit", 2 * cost - 1)
    service = start(store)
    service.evaluate(rpc(), key)
    assert operator.balance() == (cost - 1, 0)
    error = failure(service.evaluate, rpc(), key)
    assert error.code() is grpc.StatusCode.FAILED_PRECONDITION
    assert reason_and_field(error)[0] == "INSUFFICIENT_CREDIT"
    for path, body in (("/v1/systemone", system_one()), ("/v1/decisions", decisions())):
        assert service.http.post(path, json=body, headers=bearer(key)).status_code == 402
    assert len(service.engine.prompts) == 1
    assert operator.run("keys", "credit", "team", 1) == str(cost)
    service.evaluate(rpc(), key)
    assert operator.balance() == (0, 0)


def test_concurrent_requests_on_two_replicas_never_overspend(
    operator, store, store_settings, start, cost
):
    key = operator.add("--credit", 5 * cost + 7)
    with contextlib.closing(Store(Settings(**store_settings))) as second_store:
        replicas = [start(store), start(second_store)]
        for replica in replicas:
            replica.engine.open.clear()
        calls = [send(replica, key) for replica in replicas * 12]
        eventually(lambda: sum(call.done() for call in calls) == 19)
        assert operator.balance() == (5 * cost + 7, 5 * cost)
        for replica in replicas:
            replica.engine.open.set()
        assert sum(call.exception() is None for call in calls) == 5
    assert operator.balance() == (7, 0)


def test_failed_late_and_cancelled_requests_cost_nothing(operator, store, start, cost):
    key = operator.add("--credit", cost)
    service = start(store, timeout_s=2)
    service.engine.fail_with(RuntimeError())
    assert failure(service.evaluate, rpc(), key).code() is grpc.StatusCode.INTERNAL
    assert operator.balance() == (cost, 0)

    service.engine.reset()
    service.engine.open.clear()
    assert reason_and_field(failure(service.evaluate, rpc(), key))[0] == "DEADLINE_EXCEEDED"
    assert operator.balance() == (cost, 0)

    call = send(service, key)
    eventually(lambda: len(service.engine.prompts) == 2)
    call.cancel()
    eventually(lambda: operator.balance() == (cost, 0))


def test_a_running_request_keeps_its_lease_when_another_replica_starts(
    operator, store, start, cost
):
    key = operator.add("--credit", cost)
    first = start(store, lease_s=1)
    first.engine.open.clear()
    call = send(first, key)
    eventually(lambda: first.engine.prompts)
    time.sleep(1.5)
    second = start(store)
    assert reason_and_field(failure(second.evaluate, rpc(), key))[0] == "INSUFFICIENT_CREDIT"
    first.engine.open.set()
    assert call.result().usage.input_tokens == cost


@pytest.mark.parametrize("store_settings", ["postgresql"], indirect=True)
def test_a_replica_that_freezes_while_it_writes_many_charges_frees_the_key(
    operator, store, store_settings, monkeypatch
):
    operator.add("--credit", 10)
    # PostgreSQL would never time out a freeze inside it, as it sends the rows in a pipeline.
    monkeypatch.delattr(psycopg.Cursor, "executemany")
    frozen, thawed = threading.Event(), threading.Event()

    def reserve(connection):
        account = Account(connection, 1, ["a", "b"])
        for call_id in "ab":
            account.reserve(Charge(call_id, call_id, 1, "r", 5), lease_s=60)
        account.save()

    def freeze(connection):
        reserve(connection)
        frozen.set()
        thawed.wait(20)

    async def both(other):
        freezing = asyncio.create_task(store.run(freeze, 1))
        try:
            assert await asyncio.to_thread(frozen.wait, 10)
            await other.run(reserve, 1)
        finally:
            thawed.set()
        with pytest.raises(ScorerError):
            await freezing

    with contextlib.closing(Store(Settings(**store_settings))) as other:
        asyncio.run(both(other))
    assert operator.balance() == (10, 10)


def test_a_lapsed_lease_frees_its_credit_and_cannot_overspend(operator, store):
    operator.add("--credit", 10)
    dead, live = Charge("a", "a", 1, "r", 10), Charge("b", "b", 1, "r", 10)
    with store.for_command() as connection:
        take(connection, Account.reserve, dead, lease_s=-1)
        take(connection, Account.reserve, live, lease_s=60)
        with pytest.raises(ScorerError, match="running requests hold 10"):
            take(connection, Account.settle, dead)
        take(connection, Account.settle, live)
    assert operator.balance() == (0, 0)


def test_a_charge_is_undone_only_by_the_one_attempt_that_settled_it(operator, store):
    operator.add("--credit", 10)
    first, second = Charge("call", "first", 1, "r", 10), Charge("call", "second", 1, "r", 10)
    with store.for_command() as connection:
        take(connection, Account.settle, first)
        take(connection, Account.release, first)
    assert operator.balance() == (10, 0)
    with store.for_command() as connection:
        for step in (Account.settle, Account.release):
            take(connection, step, first)
            take(connection, step, second)
    assert operator.balance() == (0, 0)


def test_a_late_attempt_that_fails_does_not_refund_a_delivered_call(operator, store):
    operator.add("--credit", 10)
    delivered, late = Charge("call", "second", 1, "r", 10), Charge("call", "first", 1, "r", 10)
    with store.for_command() as connection:
        take(connection, Account.settle, delivered)
        take(connection, Account.reserve, late, lease_s=60)
        take(connection, Account.release, late)
    assert operator.balance() == (0, 0)


def test_a_retry_by_the_proxy_is_charged_once(operator, store, start, cost):
    key = operator.add("--credit", cost)
    for replica in (start(store, proxy_secret=SECRET), start(store, proxy_secret=SECRET)):
        send(replica, key, ("x-scorer-call", "forged:1"), ("x-scorer-call", f"{SECRET}:7")).result()
        assert operator.balance() == (0, 0)


@pytest.mark.parametrize("secret", [SECRET, None])
def test_no_header_from_a_caller_makes_a_call_free(operator, store, start, cost, secret):
    key = operator.add("--credit", 10 * cost)
    service = start(store, proxy_secret=secret)
    for stamp in ["guess:1", ":1", "1", "None:1"] * 2:
        headers = ("x-scorer-call", stamp), ("x-request-id", "same"), ("x-envoy-attempt-count", "2")
        send(service, key, *headers).result()
    assert operator.balance() == (2 * cost, 0)
