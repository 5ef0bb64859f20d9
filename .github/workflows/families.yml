name: Families

on:
  workflow_dispatch:
  pull_request:
    paths: [architectures/**, core/**, tests/architectures/**]

permissions:
  contents: read

jobs:
  three-ways:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install tox && tox -e peer -- tests/architectures
