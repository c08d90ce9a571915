import contextlib
import gc
import os
import signal
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

from scorer_service.access.store import Store
from scorer_service.judging.catalogue import Readouts
from scorer_service.models.checkpoint import load_tokenizer
from scorer_service.models.encoder import load_encoder
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.programs import Postgres
from tests.servers import MODEL, ScriptedEngine, altered, running
from tests.tiny_models import save_with_tokenizer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A developer's own settings must not reach the servers under test.
Settings.model_config["env_file"] = None
for name in list(os.environ):
    if name.startswith(("SCORER_", "NECRO_", "OTEL_")):
        del os.environ[name]


if os.environ.get("PYTEST_XDIST_WORKER"):  # Two pools of threads on the same cores would crawl.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _own_int8_store(tmp_path_factory):
    constants.HF_ASSETS_CACHE = os.environ["HF_ASSETS_CACHE"] = str(
        tmp_path_factory.mktemp("assets")
    )


# These files take longest. Started last, they would leave one worker busy and the other idle.
LONG_FILES = (
    "test_envoy.py",
    "test_classifier_loop.py",
    "test_lifecycle.py",
    "test_tree_matches_reference.py",
    "test_real_model.py",
    "test_serve_and_score.py",
    "test_load_and_faults.py",
    "test_pages.py",
    "test_examples.py",
    "test_python_api.py",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONG_FILES)


def pytest_collection_finish():
    gc.freeze()  # Else each full collection searches the libraries' millions of objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    for peer in ("vllm", "flide"):
        if item.get_closest_marker(peer) and not os.environ.get(f"{peer.upper()}_PYTHON"):
            pytest.skip(f"{peer.upper()}_PYTHON is not set")


@pytest.fixture(scope="session")
def model():
    return load_model(Settings(model=MODEL, device="cpu", dtype="float32", readout="plain"))


@pytest.fixture(scope="session")
def blending(model):
    """The same model with the default readout, and so with the default encoder."""
    name, old = Settings().encoder, model.evaluator.readouts
    encoder = load_encoder(name, torch.device("cpu"), model.evaluator.engine.thread, caches=True)
    served = altered(model, readouts=Readouts(old.own, old.traits, encoder), readout="auto")
    return replace(served, basis=replace(model.basis, encoder=name, encoder_digest=encoder.digest))


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer(MODEL)


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory, tokenizer):
    """A folder of random weights that load and answer at once, for tests that any model suits."""
    return save_with_tokenizer(tmp_path_factory.mktemp("checkpoint"), tokenizer)


@pytest.fixture(scope="session")
def real(model):
    """gRPC and the bridge on the real model."""
    with running(model) as service:
        yield service


@pytest.fixture(scope="session")
def shared_scripted(model):
    engine = ScriptedEngine()
    with running(altered(model, engine=engine)) as service:
        service.engine = engine
        yield service


@pytest.fixture
def scripted(shared_scripted):
    """The same servers and tokenizer, with scores from `scripted.engine`."""
    shared_scripted.engine.reset()
    return shared_scripted


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store_settings(request, tmp_path):
    """The settings that name a new, empty store."""
    if request.param == "sqlite":
        return {"data_dir": tmp_path / "data"}
    url = request.getfixturevalue("postgres").new_database()
    return {"data_dir": tmp_path / "data", "database_url": url}


@pytest.fixture
def store(store_settings):
    with contextlib.closing(Store(Settings(**store_settings))) as opened:
        opened.migrate()
        yield opened


@pytest.fixture
def start(model):
    """Starts servers with a scripted engine, and stops them after the test."""
    with contextlib.ExitStack() as stack:

        def start(store=None, **settings):
            engine = ScriptedEngine()
            own = stack.enter_context(contextlib.ExitStack())
            service = own.enter_context(running(altered(model, engine=engine), store, **settings))
            stack.callback(lambda: engine.open.set())
            service.engine, service.stop = engine, own.close
            return service

        yield start
