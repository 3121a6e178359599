# shellcheck shell=bash disable=SC2154
# Builds and tests under the sanitizers, for ./run, which has sourced setup.sh.

# build_sanitized PRESET TARGET... builds into build-PRESET.
build_sanitized() {
  install_system "libclang-rt-$llvm_version-dev"
  quietly cmake -S "$root" --preset "$1" "-DSHOAL_PYTHON:FILEPATH=$python" "-DCMAKE_CXX_COMPILER=clang++-$llvm_version"
  ninja -C "$root/build-$1" -j "$(nproc)" "${@:2}"
  export SHOAL_BUILD=$root/build-$1
}

# Tests often expect a process to fail, which could hide a report. So reports go to files, and any of them fails the run.
collect_reports() {
  reports=$SHOAL_BUILD/reports
  rm -rf "$reports"
  mkdir "$reports"
  export ASAN_OPTIONS=log_path=$reports/address UBSAN_OPTIONS=log_path=$reports/undefined:print_stacktrace=1
  # LibTorch is not instrumented, so the order of what it does cannot be seen.
  export TSAN_OPTIONS=log_path=$reports/thread:ignore_noninstrumented_modules=1
}

check_reports() {
  compgen -G "$reports/*" >/dev/null || return 0
  grep -h SUMMARY "$reports"/* | sort | uniq -c >&2
  say "the sanitizers' reports are in $reports"
  return 1
}

test_with_address_sanitizer() {
  local status=0 runtime module=$root/python/shoal/_native.so
  build_sanitized sanitizers all
  collect_reports
  if (($# == 0)); then
    ctest --preset sanitizers || status=1
    set -- --numprocesses "$(nproc)" --maxprocesses 4 --dist worksteal
  fi
  trap 'ln -sf ../../build/_native.so "$root/python/shoal/_native.so"' EXIT
  ln -sf "$SHOAL_BUILD/_native.so" "$module"
  # Python is not instrumented, so it needs the runtime loaded first. It also frees little at exit.
  runtime=$("clang++-$llvm_version" "-print-file-name=libclang_rt.asan-$(uname -m).so")
  LD_PRELOAD="$runtime libstdc++.so.6" ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 "$python" -m pytest -q "$@" || status=1
  check_reports && return "$status"
}

test_with_thread_sanitizer() {
  local status=0
  build_sanitized thread-sanitizer all
  collect_reports
  if (($# == 0)); then
    ctest --preset thread-sanitizer || status=1
    set -- --numprocesses 2 tests/python/training/test_{offload,zenflow}.py tests/python/frontends/test_serve{,_limits}.py
  fi
  "$python" -m pytest -q "$@" || status=1
  check_reports && return "$status"
}
