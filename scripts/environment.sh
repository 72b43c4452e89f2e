#!/usr/bin/env bash
# Makes a Python environment with hvdtrain and a built Horovod, for `make setup` and for the images:
#   environment.sh FOLDER [--dev] [options of `hvdtrain setup`]
set -euo pipefail

folder=${1:?name the folder of the environment}
shift
project=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "hvdtrain needs Python 3.11 or later; name one, as in: make PYTHON=python3.12" >&2
    exit 1
fi

options=(--quiet --disable-pip-version-check)
extras=""
if [[ ${1:-} == --dev ]]; then
    shift
    options+=(--editable)
    extras=dev
fi
if [[ " $* " == *" --gpu "* ]] || nvidia-smi -L >/dev/null 2>&1; then
    extras+=${extras:+,}cuda
fi

"$python" -m venv "$folder"
"$folder/bin/python" -m pip install "${options[@]}" "$project${extras:+[$extras]}"
"$folder/bin/hvdtrain" setup "$@"
