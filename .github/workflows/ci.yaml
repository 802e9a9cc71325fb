# Tests and builds, and publishes nothing. `make e2e` is not here: it needs Debian 12 with cgroups v1,
# and hosted runners are Ubuntu with v2. They have no GPU either, so the tests marked `gpu` are skipped.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  # release.yaml runs it for a tag.
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    env:
      # torch's CUDA libraries take several GB, and the disk has no room for them twice.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # The tests install their servers with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make test
      - run: make gpu-kit
      - run: sudo .ci/gpu-kit

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - part: operator
            check: validate -f /examples
          - part: engine
            check: selftest --device cpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for the engine's layers
        if: matrix.part == 'engine'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker build -f ${{ matrix.part }}/Containerfile -t hotseat-${{ matrix.part }} .
      - run: docker run --rm --network none -v "$PWD/examples:/examples:ro" hotseat-${{ matrix.part }} ${{ matrix.check }}

  chart:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make chart
