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

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint

  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11" }
          - { os: ubuntu-24.04-arm, python: "3.14" }
          - { os: windows-latest, python: "3.12" }
          - { os: macos-latest, python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      # These machines have no GPU. `.ci/run` tests the GPU back ends, on software drivers.
      GRADLOOM_TEST_DEVICES: reference,cpu
      # The workers fill the cores, so NumPy's own threads would only spin.
      OPENBLAS_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Install
        run: |
          python -m pip install "pip>=25.1"
          python -m pip install . --group test
      - run: gradloom devices
      - name: First use
        run: python -m pytest -m long tests/project/test_first_use.py
      # With CI set, the tests insist on the data set, browser and tools that `.ci/run` installs.
      - name: Tests
        run: env -u CI python -m pytest -n auto
