# shellcheck shell=bash disable=SC2154
# The set-up behind ./run, which sets $root. Everything here is silent when there is nothing to do, and
# writes only to standard error. With SHOAL_PYTHON set, nothing is installed.

llvm_version=22
python=${SHOAL_PYTHON:-$root/.venv/bin/python}
libraries=(libcli11-dev libcurl4-openssl-dev libgmock-dev libgtest-dev libhwloc-dev libhwy-dev libicu-dev
  libonig-dev libssl-dev libutf8proc-dev libxxhash-dev libyaml-dev nlohmann-json3-dev)
packages=(g++ cmake ninja-build ccache pkg-config python3-venv python3-dev "${libraries[@]}")
# Only the server needs Boost, whose headers are too large to be gathered with the libraries. Its versions conflict.
[[ -d /usr/include/boost/beast ]] || packages+=(libboost-dev)

# shellcheck source=scripts/torch.sh
source "$root/scripts/torch.sh"

say() { echo "run: $*" >&2; }

# Shows a command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1 </dev/null) && return
  echo "$output" >&2
  say "failed: $*"
  exit 1
}

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

may_use_apt() { [[ -z ${SHOAL_PYTHON:-} ]] && command -v apt-get >/dev/null; }

is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

install_system() {
  may_use_apt || return 0
  local package missing=()
  for package in "$@"; do is_installed "$package" || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  quietly as_root apt-get update
  quietly as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
}

# For the tests' own hosts. Installing the package would start a server for this machine, so it is only unpacked.
unpack_ssh_server() {
  local folder=$root/build/openssh-server
  may_use_apt && [[ ! -x $folder/usr/sbin/sshd && ! -x /usr/sbin/sshd ]] || return 0
  install_system libwrap0
  say "unpacking openssh-server into build/"
  mkdir -p "$folder"
  quietly as_root apt-get update
  quietly env -C "$folder" apt-get download openssh-server
  quietly dpkg-deb --extract "$folder"/*.deb "$folder"
  rm "$folder"/*.deb
}

# Clang is quicker with LibTorch's headers, and clang-tidy can reuse what it precompiles. g++ works too.
choose_compiler() {
  [[ -z ${CXX:-} ]] || return 0
  if may_use_apt && ! is_installed "lld-$llvm_version" && { ((EUID == 0)) || sudo -n true 2>/dev/null; }; then
    apt-cache show "clang-$llvm_version" >/dev/null 2>&1 || as_root apt-get update >/dev/null 2>&1 || true
    if apt-cache show "clang-$llvm_version" >/dev/null 2>&1; then
      install_system "clang-$llvm_version" "lld-$llvm_version"
    fi
  fi
  if command -v "clang++-$llvm_version" >/dev/null; then export CXX=clang++-$llvm_version; fi
}

# install_python FILE [PIP_FLAG...]. A copy of the requirements file marks it as installed.
install_python() {
  [[ -z ${SHOAL_PYTHON:-} ]] || return 0
  [[ -x $python ]] || quietly python3 -m venv "$root/.venv"
  cmp -s "$root/$1" "$root/.venv/$1" && return
  say "installing $1 into .venv"
  "$python" -m pip --version >/dev/null 2>&1 || quietly "$python" -m ensurepip
  quietly "$python" -m pip install -r "$root/$1" "${@:2}"
  echo "$root/python" >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/shoal.pth"
  cp "$root/$1" "$root/.venv/$1"
}

# pyarrow cannot be installed for Python 3.10, but its C++ libraries still serve, and CMake finds them in build/.
install_arrow() {
  if [[ -n ${SHOAL_PYTHON:-} || ! -d $root/.venv/lib/python3.10 ]]; then
    install_python requirements-arrow.txt
    return
  fi
  local folder=$root/build/pyarrow requirements=$root/requirements-arrow.txt
  cmp -s "$requirements" "$folder/requirements-arrow.txt" && return
  say "installing requirements-arrow.txt into build/"
  quietly "$python" -m pip install --no-deps --only-binary :all: --python-version 3.11 --ignore-requires-python \
    --upgrade --target "$folder" -r "$requirements"
  cp "$requirements" "$folder"
}

# Open MPI is optional, so it may have come since.
is_configured() {
  local cache=$root/build/CMakeCache.txt
  [[ -f $root/build/build.ninja ]] && grep -qxF "SHOAL_PYTHON:FILEPATH=$python" "$cache" &&
    { grep -qxF mpi_FOUND:INTERNAL=1 "$cache" || ! pkg-config --exists ompi-c 2>/dev/null; }
}

configure() {
  is_configured && return
  choose_compiler
  local output
  output=$(cmake -S "$root" --preset release "-DSHOAL_PYTHON:FILEPATH=$python" 2>&1) && return
  echo "$output" >&2
  say "configuring failed. Shoal needs these packages, under their Debian names: ${packages[*]}"
  exit 1
}

# set_up_beside COMMAND TARGET... also runs a command while it compiles.
set_up_beside() {
  {
    flock 9 # Ranks that another launcher starts may all get here at once.
    install_system "${packages[@]}"
    install_torch
    install_arrow
    configure
    explain_missing_module
    # Unlike a background job, the first part of a pipeline gets Ctrl-C, and is waited for if the rest fails.
    { "$1" >&2; } | ninja -C "$root/build" -j "$(nproc)" "${@:2}" |
      sed -u -E '/^ninja: (Entering|no work)|Re-checking globbed/d' >&2
  } 9<"$root/run"
}

# set_up TARGET...
set_up() { set_up_beside true "$@"; }

install_test_tools() {
  install_system chromium-headless-shell iproute2 openmpi-bin openssh-client
  unpack_ssh_server
  install_python requirements-dev.txt
}

# set_up_tests TARGET...
set_up_tests() {
  install_system "${packages[@]}" libopenmpi-dev
  set_up_beside install_test_tools "$@"
  cd "$root" || exit
}
