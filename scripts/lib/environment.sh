# shellcheck shell=bash
# Installs the pinned environments under .env/ on demand, without root. Sourced by the other scripts.

set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
env_dir=$root/.env

micromamba_url=https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0/micromamba-linux-64
micromamba_sha256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3

# A part is one environment file: its prefix under .env/, the file, and what it downloads.
declare -A parts=(
  [toolchain]="toolchain environment.yml C++ and Rust compilers, MPI and libraries (450 MB)"
  [cuda]="toolchain environments/cuda.yml the CUDA compiler (100 MB)"
  [gtest]="toolchain environments/gtest.yml GoogleTest (1 MB)"
  [package]="toolchain environments/package.yml patchelf (1 MB)"
  [python]="python environments/python.yml PyTorch, transformers, pytest (340 MB) and from PyPI compressed-tensors"
  [bindings]="python environments/bindings.yml nanobind (1 MB)"
  [clients]="clients environments/clients.yml Python, pytest (50 MB) and from PyPI the clients of the APIs (110 MB)"
  [lint]="lint environments/lint.yml the linters (260 MB)"
  [openmpi]="openmpi environments/openmpi.yml Open MPI (60 MB)"
  [browser]="browser environments/browser.yml Firefox and its driver (190 MB)"
)

say() { printf '%s\n' "$@" >&2; }

fail() {
  say "error: $*"
  exit 1
}

# Prints the parts, of those named, that are absent or whose file has changed. A prefix keeps a copy of each file.
missing_parts() {
  local part prefix file
  for part in "$@"; do
    read -r prefix file _ <<<"${parts[$part]}"
    cmp --silent "$root/$file" "$env_dir/$prefix/.parts/$part.yml" || echo "$part"
  done
}

find_package_manager() {
  type -P micromamba || type -P mamba || type -P conda || type -P "$env_dir/micromamba"
}

download_micromamba() {
  local partial=$env_dir/micromamba.partial
  mkdir -p "$env_dir"
  if type -P curl >/dev/null; then
    curl --fail --location --silent --show-error --retry 3 --output "$partial" "$micromamba_url"
  else
    wget --no-verbose --output-document "$partial" "$micromamba_url"
  fi || fail "cannot download $micromamba_url with curl or wget. Put micromamba, mamba or conda on PATH."
  if ! sha256sum --check --status <<<"$micromamba_sha256  $partial"; then
    rm -f "$partial"
    fail "$micromamba_url does not have the expected checksum. Try again, or put micromamba, mamba or conda on PATH."
  fi
  chmod +x "$partial"
  mv "$partial" "$env_dir/micromamba"
}

announce_parts() {
  local part what
  for part in $(missing_parts "$@"); do
    read -r _ _ what <<<"${parts[$part]}"
    say "Will download from conda-forge into .env/: $what."
  done
  if [[ -n $(missing_parts "$@") ]] && ! find_package_manager >/dev/null; then
    say "Will download from its makers' release into .env/: micromamba, to install those (20 MB)."
  fi
}

install_part() {
  local prefix file manager specs action=install
  read -r prefix file _ <<<"${parts[$1]}"
  prefix=$env_dir/$prefix
  find_package_manager >/dev/null || download_micromamba
  manager=$(find_package_manager)
  if [[ ! -d $prefix/.parts ]]; then
    rm -rf "$prefix" # what an interrupted run left
    action=create
  fi
  # Packages go on the command line because the three managers disagree on how to add a file to a prefix. The pins of
  # the parts already there go too, so that those stay as they are.
  rm -f "$prefix/.parts/$1.yml"
  mapfile -t specs < <(shopt -s nullglob && sed -n '/ pip:$/d; s/^  - //p' "$root/$file" "$prefix"/.parts/*.yml)
  say "Installing $file"
  (
    [[ $manager != "$env_dir/micromamba" ]] || export MAMBA_ROOT_PREFIX=$env_dir/mamba
    "$manager" "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${specs[@]}" >&2
  ) || fail "$manager could not install $file. Check the network and the free disk space, then run this again."
  mapfile -t specs < <(sed -n 's/^      - //p' "$root/$file")
  if ((${#specs[@]} > 0)); then
    "$prefix/bin/python" -m pip install --quiet --no-deps --no-compile --root-user-action ignore "${specs[@]}" >&2 ||
      fail "pip could not install ${specs[*]}. Check the network, then run this again."
  fi
  mkdir -p "$prefix/.parts"
  cp "$root/$file" "$prefix/.parts/$1.yml"
}

install_parts() {
  local part
  [[ $(uname -sm) == "Linux x86_64" ]] || fail "the pinned environment is for Linux on x86-64, and this is $(uname -sm)."
  for part in $(missing_parts "$@"); do
    install_part "$part"
  done
}
