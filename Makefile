PYTHON ?= python3.11
PEERS_PYTHON ?= python3.12
BIN := .venv/bin
# One process per core, each with one thread for its arithmetic.
PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto
export RAY_USAGE_STATS_ENABLED := 0
# Ray starts many processes, and each would compile torch afresh.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.venv/tools/bin

.PHONY: demo test quick test-oldest-ray test-trainers test-gpu trainers docs notebooks lint bench bench-all install ffmpeg

demo: install
	$(BIN)/ingest demo

# The tests that start Ray run one at a time, and the others beside them.
test: install
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(PARALLEL) --dist loadgroup
endif

# All that needs no Ray, less the few slow tests.
quick: install
	$(PARALLEL) -m "not (ray or slow or trainers)" --dist worksteal $(ARGS)

# The graph on the oldest Ray, and decoding with the oldest PyAV.
test-oldest-ray: install .venv/oldest-ray/installed
	PYTHONPATH=$(CURDIR)/.venv/oldest-ray $(PARALLEL) --dist loadgroup tests/graph \
		--ignore tests/graph/cluster tests/video tests/samples/test_pixels.py tests/datasets/test_inputs.py \
		-k "not torchcodec and not thousands" $(ARGS)

test-trainers: trainers
	$(BIN)/pytest -m trainers tests/trainers $(ARGS)

# It needs neither Ray nor FFmpeg's binary, and skips without a GPU.
test-gpu: .venv/installed
	$(BIN)/pytest -rs tests/gpu $(ARGS)

trainers: .venv/trainers/installed

docs: install
	$(BIN)/python -m tests.reference

notebooks: install
	$(BIN)/pip install --disable-pip-version-check --quiet -e '.[notebooks]'
	$(BIN)/jupyter lab notebooks $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# The benchmarks need INGEST_TEST_DATA, and a machine that is doing nothing else.
# With ARGS, which choose rows of the comparison, only that runs.
bench: install .venv-peers/installed
ifndef ARGS
	$(BIN)/python -m tests.bench.start
endif
	$(BIN)/python -m tests.bench.compare $(ARGS)

bench-all: bench
	for part in formats shards scale memory growth curation stalls shuffle soak sync sample_log; do $(BIN)/python -m tests.bench.$$part || exit; done

install: ffmpeg .venv/installed

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check 'uv>=0.11'
	touch $@

.venv/installed: pyproject.toml | .venv/created
	$(BIN)/pip install --disable-pip-version-check --no-compile -e '.[dev]'
# On all cores, unlike pip. Some packages ship files for another Python, which do not compile.
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true
	touch $@

.venv/oldest-ray/installed: .venv/installed
	$(BIN)/pip install --disable-pip-version-check --no-deps --upgrade --target $(@D) 'ray==2.60.1' 'av==15.1.0'
	touch $@

.venv/trainers/created: tests/trainers/environments.py | .venv/created
	$(BIN)/python -m tests.trainers.environments create
	touch $@

.venv/trainers/installed: .venv/trainers/created .venv/installed
	$(BIN)/python -m tests.trainers.environments add-ingest
	touch $@

.venv-peers/installed:
	$(PEERS_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --disable-pip-version-check 'lerobot[dataset,lancedb-convert]==0.7.1' 'ray[data]==2.61.0'
	touch $@

# torchcodec loads FFmpeg's shared libraries, which a static ffmpeg binary does not bring.
ffmpeg:
	@if ffmpeg -version 2>/dev/null | grep -q -- --enable-shared; then :; \
	elif command -v apt-get >/dev/null; then \
		sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
		$$sudo apt-get update -q && \
		$$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -q -y --no-install-recommends ffmpeg; \
	elif command -v brew >/dev/null; then brew install ffmpeg; \
	else echo "Install FFmpeg with its shared libraries, then run make again." >&2; exit 1; fi
