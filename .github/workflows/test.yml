name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  DO_NOT_TRACK: "1"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"

jobs:
  everything:
    name: Lint, installs and every test
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  systems:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # The Mac has an ARM processor. pylibCZIrw has no wheel for Intel Macs.
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install
        run: python -m pip install --constraint constraints.txt --requirement .ci/quick-tier.txt
      - name: The demo, through the Prefect flow
        run: patchwell demo
      - name: The main job
        run: python .ci/main_job.py main.zarr
      - name: The quick tier
        run: python -m pytest --numprocesses auto --dist loadfile --ignore tests/integration
