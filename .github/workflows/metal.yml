name: Metal

on:
  workflow_dispatch:
  pull_request:
    paths: [backends/metal/**, buildkit/**, core/src/llamaloom/ggml/**, core/src/llamaloom/runtime/**]

permissions:
  contents: read

jobs:
  conformance:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the default set, which has Metal on Apple Silicon
        run: pip install . && llamaloom plugins
      - run: pip install tox && tox -e metal
