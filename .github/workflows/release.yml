# Has passed actionlint, and has never run.
name: Release

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, cpu: x86_64 }
          - { runner: ubuntu-24.04-arm, cpu: aarch64 }
    runs-on: ${{ matrix.runner }}
    # A wheel needs the glibc that it was built on, or a later one.
    container: quay.io/pypa/manylinux_2_28_${{ matrix.cpu }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: /opt/python/cp312-cp312/bin/python -m pip install tox
      - run: /opt/python/cp312-cp312/bin/python -m tox -e release
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist

  macos:
    runs-on: macos-15
    timeout-minutes: 90
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install tox && tox -e release
      - uses: actions/upload-artifact@v4
        with:
          name: macos-15
          path: dist

  windows:
    runs-on: windows-2025
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build in Visual Studio's environment
        shell: cmd
        run: |
          for /f "usebackq delims=" %%i in (`vswhere -latest -property installationPath`) do call "%%i\VC\Auxiliary\Build\vcvars64.bat"
          set CC=cl
          set CXX=cl
          pip install tox && tox -e release
      - uses: actions/upload-artifact@v4
        with:
          name: windows-2025
          path: dist

  answer:
    needs: [linux, macos, windows]
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.10", "3.x"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist
      - name: Install the wheels, and ask a question
        shell: bash
        run: |
          pip install dist/*.whl
          llamaloom plugins
          llamaloom run -hf HuggingFaceTB/SmolLM2-135M-Instruct --temp 0 \
            -p "What is the capital of France?" < /dev/null | grep Paris

  draft:
    if: github.ref_type == 'tag'
    needs: answer
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      # Every platform makes the sdists and the pure wheels. Linux's are kept.
      - uses: actions/download-artifact@v4
        with:
          path: platforms
      - run: mkdir dist && for folder in platforms/*/ platforms/ubuntu-24.04/; do cp "$folder"* dist; done
      - run: gh release create "$GITHUB_REF_NAME" --draft --repo "$GITHUB_REPOSITORY" dist/*
        env:
          GH_TOKEN: ${{ github.token }}
