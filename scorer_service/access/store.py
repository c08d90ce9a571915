"""The database: SQLite in the data folder, or the PostgreSQL that replicas share."""

import asyncio
import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from filelock import FileLock

from scorer_service.errors import Reason, ScorerError, SetupError
from scorer_service.settings import Settings

logger = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 5
CONNECT_ARGS: dict[str, dict[str, Any]] = {
    "sqlite": {"timeout": TIMEOUT_S, "isolation_level": None},
    "postgresql": {"connect_timeout": TIMEOUT_S, "tcp_user_timeout": TIMEOUT_S * 1000},
}
MIGRATION_LOCK = 0x5C02E2


class Store:
    def __init__(self, settings: Settings) -> None:
        """Connects to nothing and creates nothing yet."""
        url = _url(settings)
        backend = url.get_backend_name()
        self._file = Path(url.database or "") if backend == "sqlite" else None
        self._name = str(self._file or url.set(query={}))  # Without the password.
        self._engine = sa.create_engine(
            url, connect_args=CONNECT_ARGS[backend], pool_pre_ping=True, hide_parameters=True
        )
        # Many rows go as one statement. In the middle of psycopg's pipeline a transaction is not
        # idle, so a replica that froze there would keep its locks.
        self._engine.dialect.use_insertmanyvalues_wo_returning = backend == "postgresql"
        self._threads = defaultdict[int | None, Executor](lambda: ThreadPoolExecutor(1, "store"))

    @property
    def exists(self) -> bool:
        return self._file is None or self._file.exists()

    def migrate(self) -> None:
        """Create the store, or bring it up to date, whole or not at all."""
        from alembic import command, config, util

        alembic = config.Config()
        alembic.set_main_option("script_location", "scorer_service.access:migrations")
        if self._file:
            self._prepare_file(self._file)
        try:
            with self.for_command() as connection:
                if not self._file:  # Replicas start together.
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
                alembic.attributes["connection"] = connection
                command.upgrade(alembic, "head")
        except util.CommandError as error:
            raise SetupError(f"a newer release wrote the store {self._name}: {error}") from None

    @contextlib.contextmanager
    def for_command(self, *, writes: bool = True) -> Iterator[sa.Connection]:
        """A transaction that blocks, and fails with a message for the operator."""
        with self._explained(), self._transaction(writes) as connection:
            yield connection

    async def run(
        self, work: Callable[[sa.Connection], T], key_id: int | None = None, *, writes: bool = True
    ) -> T:
        """A transaction on a thread. It rolls back if the caller has left before it commits."""
        abandoned = threading.Event()

        def transact() -> T:
            with self._transaction(writes) as connection:
                if not self._file:  # A frozen replica must free its key before the others give up.
                    limit = f"idle_in_transaction_session_timeout = {TIMEOUT_S * 1000 // 2}"
                    connection.exec_driver_sql(f"SET LOCAL {limit}")
                result = work(connection)
                if abandoned.is_set():
                    raise TimeoutError
                return result

        try:
            return await self._on_thread(transact, key_id)
        finally:
            abandoned.set()

    async def empty_log(self) -> None:
        """SQLite's write-ahead log keeps deleted text. While it is being read, this is skipped."""

        def checkpoint() -> None:
            with self._engine.connect() as connection:
                connection.detach()  # The pool must not hand out one that does not wait.
                # Waiting for a long reader, such as an export, would hold up every writer.
                connection.exec_driver_sql("PRAGMA busy_timeout = 100").close()
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()

        if self._file:
            await self._on_thread(checkpoint)

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(wait=False, cancel_futures=True)
        self._engine.dispose()

    async def _on_thread(self, work: Callable[[], T], key_id: int | None = None) -> T:
        # A key whose row is locked holds up only its own thread. SQLite takes one writer in all.
        thread = self._threads[None if self._file else key_id]
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await asyncio.get_running_loop().run_in_executor(thread, work)
        except (TimeoutError, sa.exc.SQLAlchemyError) as error:
            logger.error("the store %s failed with %s", self._name, type(error).__name__)
            problem = "the store of keys and credit cannot be reached"
            raise ScorerError(Reason.UNAVAILABLE, problem, retry_after_s=1) from None

    @contextlib.contextmanager
    def _transaction(self, writes: bool) -> Iterator[sa.Connection]:
        with self._engine.begin() as connection:
            if self._file:
                connection.exec_driver_sql("PRAGMA secure_delete = ON")  # For old recordings.
                # SQLite has no row locks, so a writer takes the whole file before it reads.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield connection

    def _prepare_file(self, file: Path) -> None:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite does not wait for its turn to change the journal mode.
        with FileLock(f"{file}.lock"), self._explained():
            if not file.exists():
                file.touch(mode=0o600)
            with self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            raise SetupError(f"cannot use the store {self._name}: {error.orig}") from None


def _url(settings: Settings) -> sa.URL:
    if settings.database_url is None:
        return sa.URL.create("sqlite", database=str(settings.data_dir / "store.sqlite"))
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):  # These quote the password.
        url = sa.make_url(settings.database_url.get_secret_value())
        # After an @ in the password, its rest would be taken for the host, and be printed.
        if url.get_backend_name() in ("postgres", "postgresql") and "@" not in (url.host or ""):
            url = url.set(drivername="postgresql+psycopg")
            url.get_dialect()().create_connect_args(url)  # Checks the query.
            return url
        if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            return url
    raise SetupError(
        "SCORER_DATABASE_URL must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with any @ in the password written as %40"
    )
