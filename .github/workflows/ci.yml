name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest]
        python: ["3.11", "3.13", "3.14"]
        include:
          - { system: ubuntu-24.04-arm, python: "3.13" }
          - system: macos-latest
            python: "3.13"
            # These read /proc or set a process's cores, which only Linux offers.
            options: --ignore tests/runtime/test_resources.py --ignore tests/distributed
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: pyproject.toml
      - run: .ci/run
        env:
          PYTEST_ADDOPTS: ${{ matrix.options }}
