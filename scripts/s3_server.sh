#!/usr/bin/env bash
# Installs the S3 server that the tests of remote run folders start, which is conda-forge's rclone: s3_server.sh FOLDER
# Debian 12's rclone is too old to serve S3.
set -euo pipefail

folder=${1:?name the folder to install into}

if "$folder/bin/rclone" serve s3 --help >/dev/null 2>&1; then
    exit 0
fi
for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
        exec "$tool" create --yes --quiet --prefix "$(realpath -m "$folder")" --override-channels --channel conda-forge rclone
    fi
done
echo "s3_server.sh: found no micromamba, mamba or conda; the tests of S3 skip unless a recent rclone is on the PATH" >&2
