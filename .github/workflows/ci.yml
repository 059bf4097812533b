name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    # The real data sets are not in the repository, and the package downloads only two of them.
    # So their tests are skipped here, and listed as skipped. docs/contributing.md names the files.
    name: All checks except the tests on real data
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      SKLEARN_CAAT_DATA: ""
      SKLEARN_CAAT_REQUIRE_DATA: ""
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: .ci/run

  releases:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: compatibility, python: "3.14" }
          - { target: newest, python: "3.15" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }}
