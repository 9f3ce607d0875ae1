# shellcheck shell=bash
# What the scripts share. Sourcing this file moves to the checkout's root.
set -euo pipefail
shopt -s nullglob

cache=$(realpath -m "${GLOAM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gloam}")
venv=$cache/venv
export GLOAM_CACHE=$cache RUFF_CACHE_DIR=$cache/ruff
mkdir -p "$cache"
cd -P "$(dirname "${BASH_SOURCE[0]}")/.."

say() { echo "==> $*" >&2; }

die() {
  echo "$0: $*" >&2
  exit 1
}

# Usage: stage NAME COMMAND...
# Runs the command, says how long it took, and notes that in the file $GLOAM_STAGES if there is one.
stage() {
  local start=$SECONDS
  say "$1"
  "${@:2}"
  local status=$?
  say "$1 took $((SECONDS - start)) s"
  printf '%5d s  %s\n' $((SECONDS - start)) "$1" >>"${GLOAM_STAGES:-/dev/null}"
  return $status
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    die "cannot run '$*': be root, or install sudo"
  fi
}

# Installs those of the Debian packages that are missing. On a system without apt, that is left to the user.
install_packages() {
  command -v apt-get >/dev/null || return 0
  local package missing=()
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]}"
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}"
}

# Brings the Python environment to the locked versions.
install_python_packages() (
  install_packages python3-venv
  exec 9>"$cache/venv.lock"
  flock 9
  wanted=$(cat requirements.txt requirements-lock.txt | sha256sum)
  [[ -x $venv/bin/python ]] && grep -qsxF "$wanted" "$venv/installed" && return

  say "Installing the Python packages into $venv"
  if [[ ! -x $venv/bin/python || ! -x $venv/bin/pip ]]; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || die "python3 must be 3.11 or later"
    python3 -m venv --clear "$venv"
  fi
  "$venv/bin/pip" install --disable-pip-version-check --no-compile -r requirements.txt -c requirements-lock.txt |
    sed '/^Requirement already satisfied/d'
  # pip would compile on one core. A few files of the packages are not valid for this Python, and are never imported.
  "$venv/bin/python" -m compileall -qq -j0 "$venv/lib" || true
  echo "$wanted" >"$venv/installed"
)

# Prints $CXX, or else clang 22 if it is to be had, or else g++.
choose_compiler() {
  if [[ -n ${CXX:-} ]]; then
    echo "$CXX"
  elif command -v clang++-22 >/dev/null || apt-get install --simulate clang-22 lld-22 &>/dev/null; then
    echo clang++-22
  else
    say "This system offers no clang-22. Using g++, which takes longer to build the same program."
    echo g++
  fi
}

# Removes the build folders whose checkout is gone, or has lost its build/ as a new clone in the same place has.
prune_build_folders() {
  local folder
  for folder in "$cache"/builds/*; do
    if [[ -L $folder/owner && ! -e $folder/owner ]]; then rm -rf "$folder"; fi
  done
}

# Installs what a build needs, and configures $build_dir: a folder for this checkout and this compiler alone.
# With $other_python, it is a second such folder, for the torch of that Python.
configure() {
  install_packages ccache cmake g++ libboost-context-dev libgtest-dev libxxhash-dev libyaml-cpp-dev ninja-build \
    nlohmann-json3-dev python3-venv
  install_python_packages

  local compiler options=()
  compiler=$(choose_compiler)
  if [[ $compiler == clang++-22 ]]; then
    install_packages clang-22 libclang-rt-22-dev lld-22
    # ccache can store clang's precompiled header, and what is built on it, if the header holds no timestamps.
    export CCACHE_DIR=$cache/ccache CCACHE_DEPEND=1 CCACHE_SLOPPINESS=pch_defines,time_macros
    options=(
      -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
      -DCMAKE_CXX_FLAGS="-Xclang -fno-pch-timestamp"
      -DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld-22
    )
  fi
  command -v "$compiler" >/dev/null || die "there is no compiler named $compiler"

  # CMake would remember an earlier choice, so without one its default is restored.
  if [[ -n ${GLOAM_CUDA_ARCHITECTURES:-} ]]; then
    options+=(-DCMAKE_CUDA_ARCHITECTURES="$GLOAM_CUDA_ARCHITECTURES")
  else
    options+=(-UCMAKE_CUDA_ARCHITECTURES)
  fi

  build_dir=$cache/builds/$({ echo "$PWD $compiler" && "$compiler" --version; } | sha256sum | head -c 12)
  build_dir+=${other_python:+-other-torch}
  prune_build_folders
  mkdir -p build "$build_dir"
  ln -sfn "$PWD/build" "$build_dir/owner"
  flock "$build_dir" cmake -S . -B "$build_dir" -G Ninja -DGLOAM_TESTS=ON -DGLOAM_CUDA="${GLOAM_CUDA:-AUTO}" \
    -DCMAKE_CXX_COMPILER="$compiler" -DPython_EXECUTABLE="${other_python:-$venv/bin/python}" "${options[@]}" >/dev/null
}

# Prints how many compilers may run at once: one a core, as long as each has 2 GiB of memory.
job_count() {
  local kib limit
  kib=$(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo)
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true) # a container's, which meminfo does not show
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit / 1024 < kib)); then kib=$((limit / 1024)); fi
  local cores fitting=$((kib < 2 ** 21 ? 1 : kib / 2 ** 21))
  cores=$(nproc)
  echo "${GLOAM_JOBS:-$((fitting < cores ? fitting : cores))}"
}

build_targets() { flock "$build_dir" cmake --build "$build_dir" --parallel "$(job_count)" --target "$@"; }

# Builds the program, the module of `import gloam` and any other targets, and points build/gloam at the program.
build() {
  configure
  build_targets gloam gloam_ops "$@"
  ln -sfn "$build_dir/gloam" build/gloam
}

run_ctest() { ctest --test-dir "$build_dir" --parallel "$(job_count)" --output-on-failure --no-tests=error "$@"; }

# A process for each core, so each keeps to one thread unless a test asks for more.
run_pytest() {
  OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE='' GLOAM=$build_dir/gloam GLOAM_BUILD=$build_dir \
    "$venv/bin/pytest" -o testpaths=tests -ra --numprocesses "$(job_count)" --dist worksteal "$@"
}

# Sorts the named files, or else all that git does not ignore, into cpp_files, python_files and shell_files.
collect_files() {
  local file
  cpp_files=() python_files=() shell_files=()
  for file; do [[ -e $file ]] || die "$file does not exist"; done
  while IFS= read -rd '' file; do
    [[ -f $file ]] || continue
    case $file in
      *.cpp | *.cu | *.h) cpp_files+=("$file") ;;
      *.py) python_files+=("$file") ;;
      *.txt) ;;
      *.sh | scripts/* | .ci/*) shell_files+=("$file") ;;
    esac
  done < <(git ls-files -z --cached --others --exclude-standard -- "$@")
  wait $! # for git's status
}
