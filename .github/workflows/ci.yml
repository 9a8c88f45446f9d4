name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          # Lint and the strict docs build run once, since type hints differ between versions.
          - { python: "3.11", constraints: constraints.txt, command: .ci/run }
          - { python: "3.11", constraints: .ci/oldest.txt, command: make test }
          - { python: "3.x", constraints: .ci/newest.txt, command: make test } # 3.x is the newest
    env:
      CONSTRAINTS: ${{ matrix.constraints }} # the Makefile installs with these
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install torch for the CPU, which spares gigabytes of CUDA libraries
        run: |
          python -m pip install uv
          python -m venv .venv
          uv pip install --python .venv --torch-backend cpu --constraints "$CONSTRAINTS" torch
      - run: ${{ matrix.command }}

  # Without make, which Windows lacks.
  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      OMP_WAIT_POLICY: passive
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install uv
      - run: uv pip install --system --torch-backend cpu -c constraints.txt -e ".[dev]"
      - run: nopad info
      - run: pytest -q -rs --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder

  # Keeps `make arm` working for those who have no Arm machine.
  emulated:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - name: Install torch for the CPU
        run: |
          python -m pip install uv
          python -m venv .venv
          uv pip install --python .venv --torch-backend cpu --constraints constraints.txt torch
      - run: make arm

  # Tells when a cap in pyproject.toml may be raised, or what must be mended first.
  uncapped:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      CONSTRAINTS: .ci/newest.txt
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      - name: Remove every upper bound
        run: sed -i -E 's/,?<[0-9][0-9.]*"/"/g' pyproject.toml && git diff pyproject.toml
      - name: Install torch for the CPU
        run: |
          python -m pip install uv
          python -m venv .venv
          uv pip install --python .venv --torch-backend cpu torch
      - run: make test
