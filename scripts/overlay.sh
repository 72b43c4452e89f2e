#!/usr/bin/env bash
# Puts what an environment lacks for some requirements into a folder, to be used through PYTHONPATH:
#   overlay.sh PYTHON FOLDER REQUIREMENT...
# pip's resolver chooses the versions, so this fails if the requirements do not fit together.
set -euo pipefail

python=${1:?name the Python of the environment}
folder=${2:?name the folder}
shift 2
install=("$python" -m pip install --quiet --disable-pip-version-check)

missing=$("${install[@]}" --dry-run --report - "$@" | "$python" -c '
import json, sys
for package in json.load(sys.stdin)["install"]:
    if not package["is_direct"]:
        print("{name}=={version}".format_map(package["metadata"]))
')
mkdir -p "$folder"
if [[ $missing ]]; then
    "${install[@]}" --no-deps --upgrade --target "$folder" --requirement /dev/stdin <<<"$missing"
fi
