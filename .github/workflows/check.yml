name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.13
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: test-models-1
      - run: scripts/check
