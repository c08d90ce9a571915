import contextlib
import json
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import grpc
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.command import upgrade
from alembic.migration import MigrationContext

from scorer_service.access import keyring, schema
from scorer_service.access import store as store_module
from scorer_service.access.first_start import first_start_key
from scorer_service.access.key_file import key_path
from scorer_service.access.keys import all_keys, digest_of, find_key
from scorer_service.access.store import Store
from scorer_service.errors import Reason, ScorerError
from scorer_service.settings import Settings
from tests.bodies import decisions, rpc, system_one
from tests.processes import invoke
from tests.servers import AUTH, KEY, MODEL, bearer, eventually, failure, reason_and_field


def post(service, key, **fields):
    return service.http.post("/v1/systemone", json=system_one(**fields), headers=bearer(key))


def test_a_key_works_from_add_until_revoke_on_a_running_server(operator, store, start):
    service = start(store)
    assert post(service, "sk-unknown").status_code == 401
    key = operator.add()
    time.sleep(keyring.MAX_AGE_S)
    assert post(service, key).status_code == 200
    operator.run("keys", "revoke", "team")
    time.sleep(keyring.MAX_AGE_S)
    assert post(service, key).status_code == 401
    assert operator.add() != key  # The name is free again.
    assert [bool(k["revoked"]) for k in json.loads(operator.run("keys", "list", "--json"))] == [
        True,
        False,
    ]


def test_only_a_hash_is_stored(operator, store):
    key = operator.add()
    with store.for_command() as connection:
        stored = str(connection.execute(schema.keys.select()).all())
    assert "team" in stored
    assert key[3:] not in stored + operator.run("keys", "list")


def test_allowed_models(operator, store, start):
    other, ours = operator.add("--models", "x,y"), operator.add("--models", MODEL, name="ours")
    service = start(store)
    assert [post(service, key).status_code for key in (other, ours)] == [403, 200]
    assert (
        service.http.post("/v1/decisions", json=decisions(), headers=bearer(other)).status_code
        == 403
    )
    assert failure(service.evaluate, rpc(), other).code() is grpc.StatusCode.PERMISSION_DENIED
    assert service.http.get("/v1/models", headers=bearer(other)).json() == {"models": []}


def test_replicas_share_a_rate_and_retry_after_is_true(operator, store, start, monkeypatch):
    key = operator.add("--requests-per-minute", 3)
    replicas, now = [start(store), start(store)], time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    responses = [post(replicas[index % 2], key) for index in range(4)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert responses[3].headers["Retry-After"] == "20"
    now += 19
    assert reason_and_field(failure(replicas[0].evaluate, rpc(), key))[0] == "RATE_LIMITED"
    now += 1
    assert [post(replica, key).status_code for replica in replicas] == [200, 429]


def test_what_the_server_turns_away_does_not_use_up_the_rate(operator, store, start):
    key = operator.add("--requests-per-minute", 1)
    service = start(store)
    for reason, status in ((Reason.UNAVAILABLE, 503), (Reason.OVERLOADED, 429)):
        service.engine.fail_with(ScorerError(reason, "no"))
        assert post(service, key).status_code == status
    service.engine.reset()
    assert [post(service, key).status_code for _ in range(2)] == [200, 429]


def test_one_key_cannot_fill_the_queue(operator, store, start):
    key = operator.add()
    service = start(store, queue_tokens=400)
    service.engine.open.clear()
    calls = [service.stub.Evaluate.future(rpc(), metadata=AUTH) for _ in range(50)]
    eventually(lambda: len(service.engine.prompts) + sum(call.done() for call in calls) == 50)
    admitted = len(service.engine.prompts)
    assert admitted < 50
    other = service.stub.Evaluate.future(rpc(), metadata=tuple(bearer(key).items()))
    eventually(lambda: len(service.engine.prompts) > admitted)
    service.engine.open.set()
    assert other.result().answers


def test_each_key_has_its_own_cache(operator, store, start):
    keys = [operator.add(), operator.add(name="other"), KEY]
    service = start(store)
    for key in [*keys, keys[0]]:
        service.evaluate(rpc(), key)
    namespaces = service.engine.namespaces
    assert len(set(namespaces)) == 3
    assert namespaces[0] == namespaces[3]


def test_the_first_key_is_made_once_is_listed_and_stays_revoked(operator, store, store_settings):
    folder = store_settings["data_dir"]
    key = first_start_key(store, folder)
    assert first_start_key(store, folder) == key == key_path(folder).read_text().strip()
    assert stat.S_IMODE(key_path(folder).stat().st_mode) == 0o600
    assert "first-start" in operator.run("keys", "list")
    operator.run("keys", "revoke", "first-start")
    assert first_start_key(store, folder) is None
    assert not key_path(folder).exists()


def test_no_first_key_is_made_beside_another(operator, store, store_settings):
    operator.add()
    assert first_start_key(store, store_settings["data_dir"]) is None


def test_replicas_that_start_together_migrate_once_and_make_one_key(store_settings):
    def start_up(_):
        with contextlib.closing(Store(Settings(**store_settings))) as store:
            store.migrate()
            key = first_start_key(store, store_settings["data_dir"])
            with store.for_command() as connection:
                return key, len(all_keys(connection))

    with ThreadPoolExecutor(4) as pool:
        [(key, count)] = set(pool.map(start_up, range(4)))
    assert (key[:3], count) == ("sk-", 1)


def test_the_migrations_build_the_schema(store):
    with store.for_command() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_a_store_from_a_newer_release_is_refused(operator, store):
    with store.for_command() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    assert "a newer release" in operator.attempt("keys", "list").output


@pytest.mark.parametrize("store_settings", ["postgresql"], indirect=True)
def test_with_the_store_down_stored_keys_get_503(operator, store, start, postgres):
    key = operator.add()
    service = start(store)
    assert post(service, key).status_code == 200
    postgres.stop()
    try:
        time.sleep(keyring.MAX_AGE_S)
        assert [post(service, k).status_code for k in (key, "sk-unknown", KEY)] == [503, 503, 200]
        message = operator.attempt("keys", "list").output
    finally:
        postgres.start()
    assert "cannot use the store" in message
    assert "hunter2" not in message
    eventually(lambda: post(service, key).status_code == 200)


def test_a_locked_store_blocks_nobody_else(operator, store, start, monkeypatch):
    key = operator.add("--credit", 10_000)
    service = start(store)
    assert post(service, key).status_code == 200
    before = operator.balance()
    monkeypatch.setattr(store_module, "TIMEOUT_S", 1)
    with store.for_command() as connection, ThreadPoolExecutor() as pool:
        connection.execute(schema.keys.update().values(recorded=False))
        waiting = pool.submit(post, service, key)
        eventually(lambda: service.metric("scorer_requests_running"))
        assert post(service, KEY).status_code == 200
        assert waiting.result().status_code == 503
    assert operator.balance() == before


@pytest.mark.parametrize("store_settings", ["postgresql"], indirect=True)
def test_a_locked_key_holds_up_no_other_stored_key(operator, store, start):
    locked, other = (operator.add("--credit", 10_000, name=name) for name in ("locked", "other"))
    service = start(store)
    with ThreadPoolExecutor(8) as pool, store.for_command() as connection:
        find_key(connection, "locked")
        waiting = [pool.submit(post, service, locked) for _ in range(8)]
        eventually(lambda: service.metric("scorer_requests_running") == 8)
        assert post(service, other).status_code == 200
        assert not any(call.done() for call in waiting)


@pytest.mark.parametrize("url", ["u:p@secret@127.0.0.1:1/db", "u:secret@127.0.0.1/db?port=x"])
def test_a_bad_database_url_is_named_without_its_password(tmp_path, url):
    result = invoke(tmp_path, "keys", "list", database_url=f"postgresql://{url}")
    assert "SCORER_DATABASE_URL must be" in result.stderr
    assert "secret" not in result.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["add", "team"], "is in use"),
        (["add", "a\nb"], "1 to 64"),
        (["add", "b", "--models", ","], "names no model"),
        (["revoke", "nobody"], "no key in use"),
        (["credit", "team", 5], "--set"),
        (["credit", "team", -5, "--set"], "would be -5"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, words):
    invoke(tmp_path, "keys", "add", "team")
    result = invoke(tmp_path, "keys", *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr


def test_a_key_rotates_with_an_overlap_and_keeps_its_credit(operator, store, start, monkeypatch):
    monkeypatch.setattr(keyring, "MAX_AGE_S", 0)
    first, service = operator.add("--credit", 10_000), start(store)
    second = operator.run("keys", "rotate", "team", "--overlap", "1h")
    spent = sum(post(service, key).json()["usage"]["input_tokens"] for key in (first, second))
    assert operator.balance() == (10_000 - spent, 0)
    third = operator.run("keys", "rotate", "team", "--overlap", "0")
    assert [post(service, key).status_code for key in (first, second, third)] == [401, 401, 200]

    operator.run("keys", "expire", "team", "0")
    assert "has expired" in post(service, third).text
    assert "--expires" in operator.attempt("keys", "rotate", "team").output
    operator.run("keys", "expire", "team", "2999-01-01")
    assert post(service, third).status_code == 200
    assert "9999-12-31" in operator.run("keys", "expire", "team", "9999-12-31T23:59:59-05:00")
    operator.run("keys", "rotate", "team", "--expires", "never")
    assert "until" not in operator.run("keys", "list")
    assert "is no time" in operator.attempt("keys", "add", "other", "--expires", "soon").output


def test_a_store_of_the_first_release_keeps_its_keys_and_credit(store_settings, operator, start):
    with contextlib.closing(Store(Settings(**store_settings))) as store:
        with patch("alembic.command.upgrade", lambda config, _: upgrade(config, "0001")):
            store.migrate()
        with store.for_command() as connection:
            columns = "name, digest, created_at, recorded, credit"
            values = f"'team', '{digest_of('sk-old')}', 1, false, 900"
            connection.execute(sa.text(f"INSERT INTO keys ({columns}) VALUES ({values})"))
        assert operator.balance() == (900, 0)
        assert post(start(store), "sk-old").status_code == 200
