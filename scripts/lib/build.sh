# shellcheck shell=bash
# Decides whether to build CUDA, and drives CMake with the pinned toolchain. Sourced by the other scripts.

# shellcheck source=scripts/lib/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

build_dir=$(realpath --canonicalize-missing "${MOEBIUS_BUILD_DIR:-$root/build}")

edited_folder=      # of src/, if only that folder's tests are to be built
builds_program=true # if not, there is no long first build to announce

# What CUDA 13 and our kernels need.
min_driver=580
min_compute_capability=8

all_architectures="80;90a-real;100-real;120-real"
architectures_without_gpu=$all_architectures # empty for CMake's default, which takes half as long

# Prints ON if there is a GPU that we can use and OFF if there is none. Any other GPU is an error.
detect_gpu() {
  local gpus driver capability name usable=OFF
  local remedy="or set MOEBIUS_CUDA=0 to run on the CPU."
  if ! gpus=$(nvidia-smi --query-gpu=driver_version,name --format=csv,noheader 2>&1); then
    if compgen -G '/dev/nvidia[0-9]*' >/dev/null || [[ $gpus == *mismatch* ]]; then
      fail "there is an NVIDIA GPU, but nvidia-smi fails ($gpus). Repair the driver, set MOEBIUS_CUDA=1 to build for" \
        "the GPU regardless, $remedy"
    fi
    echo OFF
    return
  fi
  IFS=, read -r driver name <<<"$(grep '^[0-9]' <<<"$gpus")" # it may warn first
  if ((${driver%%.*} < min_driver)); then
    fail "the NVIDIA driver is version $driver, and CUDA 13 needs $min_driver or later. Upgrade the driver, $remedy"
  fi
  # Asked apart, because older drivers do not know this field.
  for capability in $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep '^[0-9]'); do
    ((${capability%%.*} < min_compute_capability)) || usable=ON
  done
  [[ $usable == ON ]] || fail "the GPU (${name# }) is older than Ampere. Use a newer one, $remedy"
  echo ON
}

choose_cuda() {
  case ${MOEBIUS_CUDA:-} in
    1) echo ON ;;
    0) echo OFF ;;
    "") detect_gpu ;;
    *) fail "MOEBIUS_CUDA is '$MOEBIUS_CUDA'; set it to 1 or 0, or leave it unset." ;;
  esac
}

# choose_architectures FOLDER
# Prints the GPU architectures to build for, or nothing to leave them as they are. Ampere's PTX runs on any later card.
choose_architectures() {
  local capabilities chosen=80
  if [[ -n ${MOEBIUS_CUDA_ARCHITECTURES:-} ]]; then
    echo "$MOEBIUS_CUDA_ARCHITECTURES"
  elif capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null); then
    ! grep --quiet '^9\.' <<<"$capabilities" || chosen+=";90a-real"
    ! grep --quiet '^10\.' <<<"$capabilities" || chosen+=";100-real"
    ! grep --quiet '^12\.' <<<"$capabilities" || chosen+=";120-real"
    echo "$chosen"
  elif ! is_configured "$1" MOEBIUS_CUDA=ON; then
    echo "$architectures_without_gpu"
  fi
}

use_toolchain() {
  export PATH=$env_dir/toolchain/bin:$PATH
  export CC=x86_64-conda-linux-gnu-gcc CXX=x86_64-conda-linux-gnu-g++ CUDAHOSTCXX=x86_64-conda-linux-gnu-g++
  export CMAKE_PREFIX_PATH=$env_dir/toolchain CMAKE_GENERATOR=Ninja CMAKE_BUILD_TYPE=Release
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache
  export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
}

# is_configured FOLDER NAME=VALUE...
is_configured() {
  local folder=$1 option
  shift
  [[ -f $folder/build.ninja ]] || return 1
  for option in "$@"; do
    grep --quiet --line-regexp "${option%%=*}:[A-Z]*=${option#*=}" "$folder/CMakeCache.txt" || return 1
  done
}

# Without MOEBIUS_CUDA, a build folder stays as it was configured.
keep_cuda_choice() {
  if is_configured "$build_dir" MOEBIUS_CUDA=ON; then
    : "${MOEBIUS_CUDA:=1}"
  elif is_configured "$build_dir"; then
    : "${MOEBIUS_CUDA:=0}"
  fi
}

# configure FOLDER NAME=VALUE...: options not named keep their values.
configure() {
  local options=("${@:2}")
  is_configured "$@" || cmake -S "$root" -B "$1" --log-level=WARNING "${options[@]/#/-D}" >&2
}

announce_build() {
  [[ -d $env_dir/cargo/release ]] || say "Will download with cargo: the crates that tokenize and fetch models (40 MB)."
  if [[ ! -x $build_dir/moebius ]]; then
    local core_minutes=14 cores
    [[ $1 == OFF ]] || core_minutes=20
    cores=$(nproc)
    say "Will build with CUDA $1: about $((2 + core_minutes / cores)) minutes on $cores cores, the first time only."
  fi
}

# set_up ON|OFF PART...: says what is to come, and installs the toolchain, with CUDA or not, and those parts.
set_up() {
  local needed=(toolchain "${@:2}")
  [[ $1 == OFF ]] || needed+=(cuda)
  announce_parts "${needed[@]}"
  [[ $builds_program == false ]] || announce_build "$1"
  install_parts "${needed[@]}"
  use_toolchain
}

# prepare PART...: sets up, and configures the build folder for what those parts allow.
prepare() {
  local cuda architectures options=()
  cuda=$(choose_cuda) || exit
  [[ $cuda == OFF ]] || options+=("MOEBIUS_KERNEL_REPORT=${MOEBIUS_KERNEL_REPORT:-OFF}")
  architectures=$(choose_architectures "$build_dir")
  [[ $cuda == OFF || -z $architectures ]] || options+=("MOEBIUS_CUDA_ARCHITECTURES=$architectures")
  [[ " $* " != *" gtest "* ]] || options+=(MOEBIUS_TESTS=ON)
  [[ " $* " != *" bindings "* ]] || options+=(MOEBIUS_PYTHON=ON "Python_EXECUTABLE=$env_dir/python/bin/python")
  set_up "$cuda" "$@"
  configure "$build_dir" "MOEBIUS_CUDA=$cuda" "MOEBIUS_EDITED_FOLDER=$edited_folder" "${options[@]}"
}

# For pip, whose back end runs CMake itself in the environment that this leaves.
prepare_wheel() {
  MOEBIUS_CUDA=$(choose_cuda) || exit
  set_up "$MOEBIUS_CUDA" package
  MOEBIUS_CUDA_ARCHITECTURES=$(choose_architectures "")
  export MOEBIUS_CUDA MOEBIUS_CUDA_ARCHITECTURES CMAKE_EXECUTABLE=$env_dir/toolchain/bin/cmake
}

# install_package FOLDER: makes FOLDER/moebius as a wheel has it. It needs `prepare python bindings package`.
install_package() {
  cmake --build "$build_dir" --target moebius_python >&2
  rm -rf "$1/moebius"
  cmake --install "$build_dir" --component python --prefix "$1" >/dev/null
}

# Prints the folders of tests/ that make a GoogleTest binary. That of backend/cpu is BUILD/tests/test_cpu.
# It leaves out backend/cuda, which only a CUDA build has.
gtest_suites() {
  (cd "$root/tests" && grep --recursive --files-with-matches --include CMakeLists.txt '^moebius_test(') |
    xargs dirname | sort
}
