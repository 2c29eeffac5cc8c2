#!/bin/sh
# `make demo`: installs what embed and search need into .demo, and runs them.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
bin=$PWD/.demo/venv/bin

say() { printf '\n== %s\n' "$*"; }

# Python compiles the few modules that are used as they are imported, sooner than pip would all.
unset PYTHONDONTWRITEBYTECODE
add() { "$bin/pip" install --quiet --no-compile --disable-pip-version-check "$@"; }

add_torch() {
    if [ "${TORCH:-torch}" != torch ] || nvidia-smi -L >/dev/null 2>&1; then
        say "Installing ${TORCH:-torch}. A build for GPUs is several GB."
        add "${TORCH:-torch}"
        return
    fi
    say "Installing torch for the CPU, about 200 MB, since there is no GPU."
    offered=$("$bin/pip" index versions torch 2>/dev/null | grep -o '[0-9][0-9.]*+cpu' | head -n 1)
    if [ -n "$offered" ] && add "torch==$offered" 'torch>=2.11'; then
        return
    fi
    # The usual index has only the build for GPUs. uv knows where torch's makers keep the other.
    if add uv && "$bin/uv" pip install --python "$bin/python" --torch-backend cpu 'torch>=2.11'; then
        return
    fi
    say "That build cannot be had here. Installing the one for GPUs, which is several GB."
    add torch
}

pipeline() {
    command=$1
    shift
    "$bin/pipeline" "$command" "$@" --config demo/config.toml --uri private --state-dir .demo/state
}

if ! cmp -s pyproject.toml .demo/venv/installed; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "The demo needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12" >&2
        exit 2
    }
    say "Making a Python environment in .demo/venv."
    "$python" -m venv .demo/venv
    add_torch
    say "Installing pipeline, and what loads a model."
    add --editable '.[demo]'
    cp pyproject.toml .demo/venv/installed
fi

say "Embedding 20 household tips into a private MongoDB. The first run fetches it, and the model."
echo '$ pipeline run demo/tips.jsonl --job embed --key id'
pipeline run demo/tips.jsonl

say "Searching them by meaning. The answer has none of the question's main words."
echo '$ pipeline search "how do I descale a kettle" --limit 3'
pipeline search "how do I descale a kettle" --limit 3

say "Now ask your own question. The environment and the results are in .demo."
echo '.demo/venv/bin/pipeline search "cooking makes me cry" --state-dir .demo/state'
