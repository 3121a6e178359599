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
each '^(python|bench|scripts)/.*\.py$' "$python" -m mypy --no-error-summary
each '(^run|\.ci/run|\.sh)$' shellcheck -x
each '\.cpp$' "$python" scripts/tidy.py "clang-tidy-$llvm_version"
echo "lint: clean"
