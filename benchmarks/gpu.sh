#!/usr/bin/env bash
# Checks and times the CUDA backend on a machine with an NVIDIA card, a C++ compiler and no network.
#
#   benchmarks/gpu.sh pack DIR       where there is a network, with the same Python version
#   benchmarks/gpu.sh run DIR [...]  on the GPU's machine; further flags go to benchmarks.gpu
set -euo pipefail
[[ $# -ge 2 && $1 =~ ^(pack|run)$ ]] || { sed -n '2,5s/^# \?//p' "$0"; exit 2; }
mkdir -p "$2"
mode=$1 kit=$(realpath "$2")
shift 2
cd "$(dirname "$0")/.."
value() { sed -n "s/^$1 = \"\(.*\)\"$/\1/p" "$2"; }
peer=$(value PEER benchmarks/workers.py)
ggml=$(value REQUIREMENT buildkit/llamaloom_buildkit/pin.py)

if [[ $mode == pack ]]; then
    mapfile -t needed < <(
        sed -n '/^dependencies = \[/,/^\]/s/^ *"\(.*\)",$/\1/p' core/pyproject.toml
        sed -n 's/^ *"\(nvidia-[a-z-]*\)": "\(.*\)",$/\1==\2/p' backends/cuda/toolkit.py
    )
    python3 -m pip download -d "$kit" "${needed[@]}" regex pytest hatchling filelock setuptools \
        cmake ninja 'scikit-build-core[pyproject]' diskcache 'nvidia-nvml-dev==13.0.*'
    python3 -m pip download -d "$kit" --no-deps --no-binary ggml-python,llama-cpp-python "$ggml" "$peer"
    exit
fi

export PIP_NO_INDEX=1 PIP_FIND_LINKS=$kit HF_HUB_OFFLINE=1
LLAMALOOM_GGML_SOURCE=$(echo "$kit"/ggml_python-*.tar.gz)
export LLAMALOOM_GGML_SOURCE
python3 -m venv "$kit/ours"
"$kit/ours/bin/pip" install ./core ./backends/cuda pytest
"$kit/ours/bin/llamaloom" plugins | grep ' cuda ' || true

# The peer is built with the toolkit and for the cards that our backend chose.
if ! "$kit/peer/bin/pip" show -q llama-cpp-python 2>/dev/null; then
    python3 -m venv "$kit/peer"
    "$kit/peer/bin/pip" install nvidia-nvml-dev  # A header that it needs and we do not.
    CUDAFLAGS="-Xcompiler=-idirafter,$(echo "$kit"/peer/lib/*/site-packages/nvidia/cu13/include)"
    export CUDAFLAGS
    CMAKE_ARGS=$(PYTHONPATH=buildkit:backends/cuda "$kit/ours/bin/python" -c '
import contextlib, sys, toolkit
with contextlib.redirect_stdout(sys.stderr):
    options = toolkit.prepare().options
options |= {"GGML_CUDA": "ON", "GGML_CUDA_NCCL": "OFF", "LLAVA_BUILD": "OFF"}
options["CMAKE_INSTALL_RPATH_USE_LINK_PATH"] = "ON"
print(*(f"-D{name}={value}" for name, value in options.items()))') "$kit/peer/bin/pip" install "$peer"
fi
"$kit/ours/bin/python" -m benchmarks.gpu --peer "$kit/peer/bin/python" "$@"
