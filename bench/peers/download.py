"""SCRATCH NAME: fetches a model into the Hugging Face cache."""

import json
import sys
from pathlib import Path

from huggingface_hub import snapshot_download


def main(scratch: str, name: str) -> None:
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    Path(scratch, "result.json").write_text(json.dumps({"folder": folder}))


if __name__ == "__main__":
    main(*sys.argv[1:])
