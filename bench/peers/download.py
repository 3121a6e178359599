"""SCRATCH NAME: fetches a model into the Hugging Face cache."""

import json
import sys
from pathlib import Path

from huggingface_hub import snapshot_download


def fetch(name: str) -> str:
    return snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])


def main(scratch: str, name: str) -> None:
    Path(scratch, "result.json").write_text(json.dumps({"folder": fetch(name)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
