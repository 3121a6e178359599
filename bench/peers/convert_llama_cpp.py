"""SCRATCH MODEL OUTPUT: llama.cpp's converter writes an F16 file without a vocabulary.

The converter refuses a tokenizer that it does not know, such as the stand-in of a random model.
"""

import json
import sys
from pathlib import Path
from typing import Any

import conversion
import gguf


def main(scratch: str, model: str, output: str) -> None:
    config = json.loads(Path(model, "config.json").read_text())
    converter: Any = conversion.get_model_class(config["architectures"][0])
    converter.no_mtp = True

    def set_vocab(self: Any) -> None:
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(config["vocab_size"])

    converter.set_vocab = set_vocab
    converter(Path(model), gguf.LlamaFileType.MOSTLY_F16, Path(output)).write()
    Path(scratch, "result.json").write_text("{}")


if __name__ == "__main__":
    main(*sys.argv[1:])
