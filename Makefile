PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test schedules

run: .venv/installed
	$(BIN)/synth run dgx1 allreduce

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q synth  # the tests start many processes, which may not cache it themselves
	$(BIN)/pytest -q -n 2 --dist loadfile

schedules: .venv/installed
	for machine in dgx1 dgx-a100 dgx-h100 pcie-8 a100-2x8; do \
	  for collective in allreduce allgather reducescatter alltoall; do \
	    $(BIN)/synth solve $$machine $$collective --time-limit 20 --jobs 2 -o schedules/$$machine-$$collective.json || exit; \
	  done; \
	done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
