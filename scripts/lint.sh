#!/usr/bin/env bash
# lint.sh PYTHON LLVM_VERSION [FILE...]: checks the given files, or all. Run it through ./run lint.
set -euo pipefail
python=$1
llvm_version=$2
files=("${@:3}")
((${#files[@]})) || mapfile -t files < <(git ls-files --cached --others --exclude-standard)

# each PATTERN COMMAND...: runs the command on the files that match, if any do.
each() { { printf '%s\n' "${files[@]}" | grep -E "$1" || true; } | xargs -r -d '\n' "${@:2}"; }

each '\.(h|cpp|cu)$' "clang-format-$llvm_version" --dry-run --Werror
each '\.py$' "$python" -m ruff format --check --quiet
each '\.py$' "$python" -m ruff check --quiet
each '^(python|bench)/.*\.py$' "$python" -m mypy --no-error-summary
each '(^run|\.ci/run|\.sh)$' shellcheck -x

# clang-tidy needs a file's compile command, and code for a GPU has one only where its toolchain was found.
mapfile -t files < <(for file in "${files[@]}"; do
  if [[ $file != *sycl* && $file != src/shoal/vendors/* ]] || grep -qF "/$file\"" build/compile_commands.json; then
    echo "$file"
  fi
done)
each '\.cpp$' -n 1 -P "$(nproc)" "clang-tidy-$llvm_version" -p build --quiet
echo "lint: clean"
