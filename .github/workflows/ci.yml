name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install torch for the CPU, which spares gigabytes of CUDA libraries
        run: |
          python -m pip install uv
          python -m venv .venv
          uv pip install --python .venv --torch-backend cpu --requirements constraints.txt
      - run: .ci/run
