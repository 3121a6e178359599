"""SCRATCH MODEL TEXT_FILE: the text's token ids, with no special tokens."""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer


def main(scratch: str, model: str, file: str) -> None:
    tokenizer = Tokenizer.from_file(str(Path(model, "tokenizer.json")))
    ids = tokenizer.encode(Path(file).read_text(), add_special_tokens=False).ids
    Path(scratch, "result.json").write_text(json.dumps({"ids": ids}))


if __name__ == "__main__":
    main(*sys.argv[1:])
