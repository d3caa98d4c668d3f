#!/usr/bin/env bash
# bash launch.sh SCRIPT [flags]       run a training script, or your copy of one
# bash launch.sh test [pytest flags]  run the tests
#
# Uses $PYTHON, or the active Python, if it has the requirements. Otherwise it sets up .venv beside
# this file, once. With NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT, under SLURM, or with
# --max-restarts N among the flags, it hands over to torchrun.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

if [[ $# -eq 0 || $1 == -* ]]; then
    echo "usage: bash launch.sh SCRIPT [flags], or bash launch.sh test [pytest flags]" >&2
    echo "scripts:" $(cd "$here" && ls train_*.py) >&2
    [[ ${1:-} == -h || ${1:-} == --help ]] && exit 0 || exit 2
fi
script=$1
shift
needed=$(grep -v '^#' "$here/requirements.txt")
if [[ $script == test ]]; then
    needed+=" pytest>=8 hypothesis>=6"
elif [[ ! -f $script ]]; then
    [[ -f $here/$script ]] || { echo "error: no script called $script" >&2 && exit 2; }
    script=$here/$script
fi

# Reads package metadata, since importing torch would take seconds.
has_requirements() {
    command -v "$1" >/dev/null && "$1" - $needed <<'PYTHON'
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

python=${PYTHON:-$(command -v python || echo python3)}
if ! command -v "$python" >/dev/null; then
    echo "error: cannot find $python. Install Python 3.10 or newer, or set PYTHON." >&2
    exit 2
fi
if ! has_requirements "$python"; then
    venv=$here/.venv
    if [[ ! -f $venv/ready ]] || ! has_requirements "$venv/bin/python"; then
        (
            if command -v flock >/dev/null; then flock 9; fi # a job's tasks all start at once
            if [[ ! -f $venv/ready ]] || ! has_requirements "$venv/bin/python"; then
                echo "$python lacks some requirements: installing them into $venv, once" >&2
                "$python" -m venv "$venv"
                "$venv/bin/python" -m pip install $needed >&2
                touch "$venv/ready"
            fi
        ) 9>"$here/.venv.lock"
    fi
    python=$venv/bin/python
fi

export PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} # a copy of a script finds common/ from anywhere
export LAUNCH_SH=${BASH_SOURCE[0]}                 # for the commands that a script suggests
if [[ $script == test ]]; then
    cd "$here"
    exec "$python" -m pytest "$@"
elif [[ -n ${NNODES:-}${SLURM_JOB_ID:-} || " $*" == *" --max"[-_]restarts* ]]; then
    exec "$python" -m common._run.cluster "$script" "$@"
else
    exec "$python" "$script" "$@"
fi
