#!/usr/bin/env bash
# bash launch.sh SCRIPT [flags]       run a training script, or your copy of one
# bash launch.sh test [pytest flags]  run the tests
# bash launch.sh gpu                  test this machine's GPUs, and time every stage on one
#
# Uses $PYTHON, or the active Python, if it has the requirements. Otherwise it sets up .venv beside
# this file, once. With NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT, under SLURM, or with
# --max-restarts N among the flags, it hands over to torchrun.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

if [[ $# -eq 0 || $1 == -* ]]; then
    echo "usage: bash launch.sh SCRIPT [flags], bash launch.sh test [pytest flags], or bash launch.sh gpu" >&2
    echo "scripts:" $(cd "$here" && ls train_*.py) >&2
    [[ ${1:-} == -h || ${1:-} == --help ]] && exit 0 || exit 2
fi
script=$1
shift
requirements=$(grep -v '^#' "$here/requirements.txt")
needed=$requirements
if [[ $script == test ]]; then
    needed+=" pytest>=8 hypothesis>=6"
elif [[ $script == gpu ]]; then
    needed+=" pytest>=8 hypothesis>=6 pytest-xdist>=3"
elif [[ ! -f $script ]]; then
    [[ -f $here/$script ]] || { echo "error: no script called $script" >&2 && exit 2; }
    script=$here/$script
fi

# Reads package metadata, since importing torch would take seconds.
has_requirements() {
    "$1" - $needed <<'PYTHON'
import re, sys
from importlib import metadata

def numbers(version):
    return [int(part) for part in re.findall(r"\d+", version)[:3]]

try:
    pairs = [requirement.split(">=") for requirement in sys.argv[1:]]
    sys.exit(any(numbers(metadata.version(name)) < numbers(lowest) for name, lowest in pairs))
except metadata.PackageNotFoundError:
    sys.exit(1)
PYTHON
}

version_of() {
    "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
}

venv_is_ready() {
    [[ -f $venv/ready && $(version_of "$venv/bin/python") == "$version" ]] &&
        has_requirements "$venv/bin/python"
}

# A job's tasks all start at once. Where flock is missing or fails, a folder serves as the lock.
lock_venv() {
    flock 9 2>/dev/null && return
    local lock=$venv.lock.d told=
    until mkdir "$lock" 2>/dev/null; do
        [[ $told ]] || echo "waiting for another installation. If there is none, remove $lock" >&2
        told=1
        find "$lock" -maxdepth 0 -mmin +60 -exec rmdir {} + 2>/dev/null || true # its job was killed
        sleep 1
    done
    trap 'rmdir "$venv.lock.d"' EXIT
}

set_up_venv() {
    echo "$python lacks some requirements: installing them into $venv, once" >&2
    if [[ -e $venv && $(version_of "$venv/bin/python") != "$version" ]]; then
        local aside=$venv.old-$(date +%s) # it may hold packages of the user's
        echo "$venv has no working Python $version, so it is moved to $aside" >&2
        mv "$venv" "$aside"
    fi
    "$venv/bin/python" -m pip --version &>/dev/null || "$python" -m venv "$venv"
    if ! "$venv/bin/python" -m pip install $needed >&2; then
        echo "error: cannot install requirements.txt. Without internet, see docs/cluster.md." >&2
        exit 1
    fi
    touch "$venv/ready"
}

python=${PYTHON:-$(command -v python || echo python3)}
if ! version=$(version_of "$python"); then
    echo "error: cannot run $python. Install Python 3.10 or newer, or set PYTHON." >&2
    exit 2
fi
venv=$here/.venv
if [[ $version == 2.* || $version == 3.? ]]; then
    if ! version=$(version_of "$venv/bin/python") || ! venv_is_ready; then
        echo "error: $python is Python $(version_of "$python"). Set PYTHON to 3.10 or newer." >&2
        exit 2
    fi
    python=$venv/bin/python # which another Python has made
elif ! has_requirements "$python"; then
    if [[ $script == gpu ]] && needed=$requirements has_requirements "$python"; then
        # .venv would get the default torch, which is not the one to test.
        echo "error: first run: $python -m pip install pytest hypothesis pytest-xdist" >&2
        exit 2
    fi
    if ! venv_is_ready; then
        (
            lock_venv
            if ! venv_is_ready; then set_up_venv; fi
        ) 9>"$venv.lock"
    fi
    python=$venv/bin/python
fi

export PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} # a copy of a script finds common/ from anywhere
export LAUNCH_SH=${BASH_SOURCE[0]}                 # for the commands that a script suggests
if [[ $script == test ]]; then
    cd "$here"
    exec "$python" -m pytest "$@"
elif [[ $script == gpu ]]; then
    cd "$here"
    exec "$python" -m tests.benchmarks.gpu "$@"
elif [[ -n ${NNODES:-}${SLURM_JOB_ID:-} || " $*" == *" --max"[-_]restarts* ]]; then
    exec "$python" -m common.cluster "$script" "$@"
else
    exec "$python" "$script" "$@"
fi
