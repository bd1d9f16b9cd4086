#!/usr/bin/env bash
# Runs pytest on AArch64 under QEMU: qemu.sh FOLDER ARGUMENTS...
# It needs Debian or Ubuntu with qemu-user, and an archive that has arm64. The first run downloads
# that system's Python and the packages, for arm64, into FOLDER. It needs no root.
set -euo pipefail
command -v qemu-aarch64 >/dev/null || { echo "this needs the qemu-user package" >&2; exit 1; }
mkdir -p "$1"
folder=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."

if [[ pyproject.toml -nt $folder/installed ]]; then
  mkdir -p "$folder"/{lists,archives}/partial
  : >"$folder/status"
  apt=(
    apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDebug::NoLocking=1
    -oDir::State::Lists="$folder/lists" -oDir::State::Status="$folder/status"
    -oDir::Cache="$folder" -oDir::Cache::Archives="$folder/archives"
  )
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
  for package in "$folder"/archives/*.deb; do dpkg -x "$package" "$folder/root"; done
  version=$(readlink "$folder/root/usr/bin/python3")
  "${PYTHON:-python3}" - >"$folder/requirements.txt" <<'END'
import tomllib

project = tomllib.load(open("pyproject.toml", "rb"))["project"]
print(*project["dependencies"], "pytest", "scipy", "threadpoolctl", sep="\n")
END
  "${PYTHON:-python3}" -m pip install --quiet --no-warn-conflicts --no-compile --upgrade --target "$folder/site" \
    --only-binary :all: --python-version "${version#python}" --platform manylinux2014_aarch64 \
    --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 -r "$folder/requirements.txt"
  touch "$folder/installed"
fi

unset OPENBLAS_CORETYPE # It would name a processor of this machine's kind.
PYTHONPATH=$folder/site PYTHONPYCACHEPREFIX=$folder/bytecode exec qemu-aarch64 -cpu neoverse-n1 \
  -L "$folder/root" "$folder/root/usr/bin/python3" -m pytest "$@"
