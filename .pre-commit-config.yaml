repos:
  - repo: local
    hooks:
      - id: lint
        name: clang-format, clang-tidy, ruff, mypy and shellcheck
        entry: ./run lint
        language: system
        require_serial: true
