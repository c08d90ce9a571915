PYTHON ?= python3
BIN := .venv/bin
# The generator is old on purpose: stubs refuse any runtime older than the one that wrote them.
GENERATOR := .tools/stubs/bin
PROTO := proto/scorer_service/v1/scorer.proto
STUBS_OUT ?= .

.PHONY: serve test lint bench gpu-check stubs check-stubs

serve: .venv/installed $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),.venv/cuda)
	exec $(BIN)/scorer serve $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed
	$(BIN)/python -m benchmarks.service $(ARGS)

# Everything for a GPU, on random weights. It needs only torch, transformers and pytest.
gpu-check:
	$(PYTHON) -m pytest --noconftest -m gpu tests/engine/test_tree_matches_reference.py tests/engine/test_delta_rule.py
	for shape in qwen3.5-0.8b qwen3.5-4b; do $(PYTHON) -m benchmarks.engine --shape $$shape || exit 1; done

stubs: .tools/stubs/installed
	PATH="$(CURDIR)/$(GENERATOR):$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=$(STUBS_OUT) --pyi_out=$(STUBS_OUT) \
		--grpc_python_out=$(STUBS_OUT) --mypy_grpc_out=$(STUBS_OUT) $(PROTO)

check-stubs:
	rm -rf .tools/fresh && mkdir -p .tools/fresh
	$(MAKE) stubs STUBS_OUT=.tools/fresh
	diff -r -x __init__.py -x __pycache__ .tools/fresh/scorer_service/v1 scorer_service/v1

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[test,lint]'
	touch $@

.venv/cuda: .venv/installed
	$(BIN)/pip install -c constraints.txt -e '.[cuda]'
	touch $@

.tools/stubs/installed:
	$(PYTHON) -m venv .tools/stubs
	$(GENERATOR)/pip install -q grpcio-tools==1.71.2 mypy-protobuf==3.7.0
	touch $@
