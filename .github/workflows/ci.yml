name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        env: >-
          ${{ fromJSON(github.event_name == 'schedule' && '["latest"]' ||
          '["lint", "tf527", "slow", "upstream", "tf517", "tf457", "tf446", "tf441", "nodeepspeed", "nokernels",
          "package", "torch23", "torch24", "torch27", "torch28", "bnb0460", "bnb0461", "trl", "llamafactory", "swift"]') }}
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: make matrix ENVS=${{ matrix.env }}
