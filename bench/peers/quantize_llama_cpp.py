"""SCRATCH GGUF KIND OUTPUT: llama.cpp quantizes a model to Q8_0 or Q4_0, with its default choices."""

import ctypes
import sys
from pathlib import Path

import llama_cpp as api


def main(scratch: str, gguf: str, kind: str, output: str) -> None:
    api.llama_backend_init()
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(gguf.encode(), output.encode(), ctypes.byref(options)):
        sys.exit(f"llama.cpp cannot quantize {gguf}")
    Path(scratch, "result.json").write_text("{}")


if __name__ == "__main__":
    main(*sys.argv[1:])
