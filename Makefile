PYTHON ?= python3
BIN := .venv/bin
CONDA_CREATE := micromamba create --yes --quiet --channel conda-forge --prefix

.PHONY: install demo test lint soak rtsp-server system-packages robot-python test-floors

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/crossband demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: install
	$(BIN)/python benchmarks/soak.py

# The oldest supported Python, NumPy and torch.
FLOOR_TESTS := tests/crossband tests/calib/formats tests/models --ignore tests/models/test_export.py \
	tests/daemon/test_pipeline.py tests/daemon/test_register.py tests/daemon/sources/test_recordings.py

test-floors: .venv/floors/installed
	.venv/floors/bin/python -m pytest $(FLOOR_TESTS)

.venv/floors/installed: pyproject.toml | install
	$(CONDA_CREATE) $(CURDIR)/.venv/floors python=3.10 pip numpy=1.26 'pytorch=2.5.*=cpu*'
	.venv/floors/bin/python -m pip install --quiet --editable '.[ros]' 'numpy==1.26.*' \
		'torch==2.5.*' 'av==17.1.*' hypothesis mcap-ros2-support pytest
	touch $@

# The targets below install what some tests need; without it, those tests are skipped.

rtsp-server: .venv/tools/bin/mediamtx

.venv/tools/bin/mediamtx: | install
	$(CONDA_CREATE) $(CURDIR)/.venv/tools mediamtx=1.17.1

SYSTEM_PACKAGES := chromium chromium-driver cppzmq-dev g++ libmsgpack-cxx-dev prometheus systemd
APT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq

# Where systemd runs, Debian also starts its Prometheus service, which the tests do not need.
system-packages:
	$(APT) update
	$(APT) install --yes --no-install-recommends $(SYSTEM_PACKAGES) >/dev/null

# Ubuntu 22.04's package versions, with crossband installed as in docs/subscribing.md. That pip
# exposes the system's setuptools to the build, which --no-build-isolation reproduces.
robot-python: .venv/robot/installed
	.venv/robot/bin/python -m pip install --quiet --no-deps --no-build-isolation --force-reinstall .
	rm -rf build

.venv/robot/installed: | install
	$(CONDA_CREATE) $(CURDIR)/.venv/robot python=3.10 pip
	.venv/robot/bin/python -m pip install --quiet pip==22.0.2 setuptools==59.6.0 wheel==0.37.1 \
		numpy==1.21.5 pyzmq==22.3.0 msgpack==1.0.3
	touch $@
