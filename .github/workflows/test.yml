name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-lowest]
    env:
      MQKIT_BROKERS: containers
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      # Fault-injection tests start private broker processes from this cache.
      - uses: actions/cache@v5
        with:
          path: ~/.cache/mqkit
          key: brokers-${{ hashFiles('.python-version', 'contract_tests/brokers/**') }}
      - run: make brokers
      - run: make ${{ matrix.target }}
      - if: failure()
        run: docker compose --file contract_tests/compose.yaml logs --tail 200
