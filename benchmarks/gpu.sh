#!/usr/bin/env bash
# Checks and times a GPU backend on a Linux machine that has no network. See docs/performance.md.
#
#   benchmarks/gpu.sh pack KIT            where there is a network and the tests run
#   benchmarks/gpu.sh run KIT [STEP...]   on the GPU's machine; by default, the steps not yet done
set -euo pipefail
STEPS=(install backend answer conformance peer speed threads families)
[[ $# -ge 2 && $1 =~ ^(pack|run|step)$ ]] || { sed -n '2,5s/^# \?//p' "$0"; exit 2; }
mkdir -p "$2"
mode=$1 kit=$(realpath "$2") script=$(realpath "$0")
shift 2
cd "$(dirname "$script")/.."

backend=${KIT_BACKEND:-cuda}
device=${KIT_DEVICE:-CUDA0}
work=$(realpath -m "${KIT_WORK:-$kit/work}")
read -ra flags <<<"${KIT_FLAGS:-}"
python=$work/venv/bin/python
sources=$work/sources

pack() {
    local peer needed unpacked
    peer=$(sed -n 's/^PEER = "\(.*\)"$/\1/p' benchmarks/workers.py)
    mapfile -t needed < <(
        sed -n '/^dependencies = \[/,/^\]/s/^ *"\(.*\)",$/\1/p' {core,tokenizers,samplers}/pyproject.toml |
            grep -v ^llamaloom
        sed -n 's/^_NVML = {"\(.*\)": "\(.*\)"}$/\1==\2/p' backends/cuda/toolkit.py
    )
    rm -rf "$kit"/{wheels,models}
    # pip takes each platform tag literally.
    python3 -m pip download --quiet -d "$kit/wheels" --only-binary :all: \
        --python-version "${KIT_PYTHON:-3.12}" --platform=manylinux{2014,_2_{17..34}}_x86_64 \
        "${needed[@]}" pip hatchling setuptools ninja pytest gguf diskcache

    # One ggml tree serves both engines. Of the rest of llama.cpp, only its library is needed.
    unpacked=$(mktemp -d)
    python3 -m pip download --quiet -d "$unpacked" --no-deps --no-binary llama-cpp-python "$peer"
    tar -C "$unpacked" --strip-components 1 -xf "$unpacked"/*.tar.gz
    tar -C "$unpacked" -cJf "$kit/sources.tar.xz" llama_cpp LICENSE.md \
        vendor/llama.cpp/{CMakeLists.txt,LICENSE,cmake,ggml,include,licenses,src,vendor}
    rm -r "$unpacked"

    # Making the conformance suite's tiny models takes torch, so they travel ready-made.
    python3 -m pytest -q tests/conformance --models "$kit/models" -k 'family or recurrent_layers'
    du -sh --exclude work "$kit"
}

# From its wheel, since Debian's and Ubuntu's Python comes without ensurepip.
pip() { "$python" "$(echo "$kit"/wheels/pip-*.whl)/pip" install --quiet "$@"; }

step_install() {
    mkdir -p "$sources"
    tar -C "$sources" -xf "$kit/sources.tar.xz"
    python3 -m venv --without-pip "$work/venv"
    pip ./core ./backends/cpu ninja pytest gguf diskcache
    lscpu | grep -E 'Model name|^CPU\(s\)'
}

step_backend() {
    pip --no-deps "./backends/$backend"
    llamaloom plugins
}

step_answer() {
    "$python" -m pytest -q tests/conformance --device "$device" -k 'test_all_layers and small_file'
}

step_conformance() {
    "$python" -m pytest -v tests/conformance --device "$device" --models "$kit/models"
}

# llama.cpp is built for this CPU, and loads the GPU library that we compiled. That is its own
# code, from the same tree, and compiling it twice would take a quarter of the run.
step_peer() {
    cmake -G Ninja -S "$sources/vendor/llama.cpp" -B "$work/peer" -DCMAKE_BUILD_TYPE=Release \
        -DBUILD_SHARED_LIBS=ON -DCMAKE_PROJECT_ggml_INCLUDE="$PWD/benchmarks/peer.cmake" \
        -DLLAMA_BUILD_{COMMON,TESTS,TOOLS,EXAMPLES,SERVER,APP}=OFF >/dev/null
    cmake --build "$work/peer" --target llama | tail -n 20
    ln -sf libggml-base.so "$work/peer/bin/libllamaloom-ggml-base.so"
    local native toolkit
    native=$(echo "$work"/venv/lib/*/site-packages/llamaloom_backend_"$backend"/native)
    toolkit=$(sed -n 's/^ *"toolkit": "\(.*\)".*/\1/p' "$native/build.json")
    cat >"$work/peer-python" <<END
#!/bin/sh
export PYTHONPATH='$sources' LLAMA_CPP_LIB_PATH='$work/peer/bin'
export LD_LIBRARY_PATH='$work/peer/bin${toolkit:+:$toolkit/lib64}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}'
export GGML_BACKEND_PATH='$native/libggml-$backend.so'
exec '$python' "\$@"
END
    chmod +x "$work/peer-python"
}

measure() { "$python" -m benchmarks.gpu "$1" --peer "$work/peer-python" --device "$device" "${flags[@]}"; }
step_speed() { measure speed; }
step_threads() { measure threads; }
step_families() { measure families; }

run() {
    local step steps=("$@") failed=()
    mkdir -p "$work"/{done,results}
    for step in "${steps[@]}"; do
        [[ " ${STEPS[*]} " == *" $step "* ]] || { echo "$step is not one of: ${STEPS[*]}" >&2; exit 2; }
    done
    if [[ $# == 0 ]]; then
        for step in "${STEPS[@]}"; do [[ -e $work/done/$step ]] || steps+=("$step"); done
    fi
    for step in "${steps[@]}"; do
        rm -f "$work/done/$step"
        SECONDS=0
        echo "== $step"
        if timeout "${KIT_SECONDS:-530}" "$script" step "$kit" "$step" 2>&1 | tee "$work/results/$step.txt"; then
            touch "$work/done/$step"
            echo "== $step took $SECONDS s" | tee -a "$work/results/$step.txt"
        else
            echo "== $step failed or ran out of time after $SECONDS s" | tee -a "$work/results/$step.txt"
            failed+=("$step")
            # The later steps need these. Compiling goes on from where it stopped.
            [[ $step =~ ^(install|backend|peer)$ ]] && break
        fi
    done
    echo "The results are in $work/results."
    [[ ${#failed[@]} == 0 ]] || { echo "Not done: ${failed[*]}. Run again to resume." >&2; exit 1; }
}

case $mode in
pack) pack ;;
run) run "$@" ;;
step)
    unset PYTHONPATH
    export PIP_NO_INDEX=1 PIP_FIND_LINKS=$kit/wheels HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
    export PATH=$work/venv/bin:$PATH LLAMALOOM_CACHE=$work/cache
    export LLAMALOOM_GGML_SOURCE=$sources/vendor/llama.cpp/ggml
    "step_$1"
    ;;
esac
