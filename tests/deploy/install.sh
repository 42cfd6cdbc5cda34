#!/usr/bin/env bash
# Puts what `make check-deploy` needs into the folder given. For Debian, as root, with micromamba on PATH.
set -euo pipefail
mkdir -p "$1"
cd "$1"

for program in apt-get micromamba; do
    command -v "$program" >/dev/null || { echo "check-deploy needs $program" >&2; exit 1; }
done
[ "$(id -u)" = 0 ] || { echo "check-deploy needs root, to build and run the image" >&2; exit 1; }

# Each folder counts only once it has this file, so an interrupted step is done again.
is_missing() { [ ! -e "$1/complete" ] && rm -rf --one-file-system "$1"; }

if ! { command -v buildah && command -v debootstrap && command -v bwrap; } >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends buildah debootstrap bubblewrap
fi

if is_missing conda; then
    micromamba create --yes --quiet --prefix "$PWD/conda" --channel conda-forge \
        kubernetes-helm kubernetes-server kubernetes-client etcd docker-compose
    touch conda/complete
fi

# Unpacked, as installing it would start a server on every interface.
if is_missing prometheus; then
    mkdir prometheus
    apt-get update -qq
    for package in prometheus promtool; do
        if [ ! -e "prometheus/usr/bin/$package" ]; then
            (cd prometheus && apt-get download -qq "$package" && dpkg-deb --extract "$package"_*.deb . && rm ./*.deb)
        fi
    done
    touch prometheus/complete
fi

# Stands in for the official Python image, so that no image registry is needed.
if is_missing base; then
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm base >base.log
    rm -rf base/var/cache/apt/archives/*.deb base/var/lib/apt/lists/*
    touch base/complete
fi
