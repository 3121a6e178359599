"""The fp32 weights of a checkpoint that an engine saved, in one process and with no model.

As a program: python -m shoal.utils.zero_to_fp32 CHECKPOINT_DIR OUTPUT_DIR
"""

import argparse
import importlib
import io
import json
import os
import re
import sys
from pathlib import Path

import torch

from shoal import _lacking, _native, _stored_weights
from shoal._engine import checkpoints

Folder = str | os.PathLike[str]
StateDict = dict[str, torch.Tensor]


class _NoCheckpointError(_native.InputError, FileNotFoundError):
    """Code that was written for DeepSpeed catches the second."""


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> StateDict:
    """The tag is by default the one that `latest` names. `lazy_mode` changes nothing."""
    folder = _tag_folder(Path(checkpoint_dir), tag)
    _native.verify_checkpoint(folder)
    state = json.loads((folder / "manifest.json").read_text())["state"]
    left_out = set(state.get("frozen", ())) if exclude_frozen_parameters else set()
    readers = _stored_weights.open_files(_stored_weights.weight_files(folder))
    weights = {name: read().float() for name, read in readers.items() if name not in left_out}
    weights |= {alias: weights[name] for alias, name in state.get("aliases", {}).items() if name in weights}
    if not (folder / "buffers.pt").exists():  # `shoal train` has none.
        return weights
    buffers = torch.load(folder / "buffers.pt", map_location="cpu", weights_only=True)
    return weights | {name: one.float() if one.is_floating_point() else one for name, one in buffers.items()}


def load_state_dict_from_zero_checkpoint(
    model: torch.nn.Module, checkpoint_dir: Folder, tag: str | None = None
) -> torch.nn.Module:
    """Moves the model, which no engine may hold, to the CPU and loads the weights into it."""
    model.cpu().load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes pytorch_model.bin or model.safetensors, or shards of it with an index, as transformers does."""
    most_bytes = _parse_size(max_shard_size)
    weights = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    shards = _split_into_files(weights, most_bytes)
    stem, suffix = ("model", "safetensors") if safe_serialization else ("pytorch_model", "bin")
    output = Path(output_dir)
    output.mkdir(parents=True, exist_ok=True)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.{suffix}" if len(shards) > 1 else f"{stem}.{suffix}"
        places |= dict.fromkeys(shard, name)
        if safe_serialization:  # That format has no shared tensors.
            copies = {key: tensor.clone() for key, tensor in shard.items()}
            importlib.import_module("safetensors.torch").save_file(copies, output / name, {"format": "pt"})
        else:
            torch.save(shard, output / name)
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(one.nbytes for one in weights.values())},
            "weight_map": places,
        }
        (output / f"{stem}.{suffix}.index.json").write_text(json.dumps(index, indent=2) + "\n")


def get_model_state_file(checkpoint_dir: Folder, zero_stage: int) -> io.BytesIO:
    """A file for torch.load with the client state of a tag's folder, which DeepSpeed's has at its top."""
    return _file_of(checkpoints.read_client_state(_tag_folder(Path(checkpoint_dir), None)))


def get_optim_files(checkpoint_dir: Folder) -> list[io.BytesIO]:
    """One file for torch.load, with only the stage. A checkpoint has whole tensors, as at stage 0."""
    _tag_folder(Path(checkpoint_dir), None)
    return [_file_of({"optimizer_state_dict": {"zero_stage": 0}})]


def _file_of(value: object) -> io.BytesIO:
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file


def _tag_folder(root: Path, tag: str | None) -> Path:
    folder = root / (tag or _stored_weights.latest_tag(root) or "")
    if any(folder.glob("*_model_states.pt")):
        raise _native.InputError(
            f"DeepSpeed wrote {folder}; open it with engine.load_checkpoint or `shoal import` instead"
        )
    if not (folder / "manifest.json").is_file():
        raise _NoCheckpointError(f"{folder} is not a checkpoint; name the folder given to save_checkpoint")
    return folder


def _parse_size(size: int | str | None) -> float:
    if size is None:
        return float("inf")
    match = re.fullmatch(r"([\d.]+) ?(?:([KMGT])(I?)B)?", str(size).upper())
    if match is None:
        raise _native.InputError(f'max_shard_size is "{size}"; give a size such as "5GB"')
    unit: int = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
    return float(match[1]) * unit


def _split_into_files(weights: StateDict, most_bytes: float) -> list[StateDict]:
    shards: list[StateDict] = [{}]
    used = 0
    for name, tensor in weights.items():
        if used and used + tensor.nbytes > most_bytes:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    return shards


def _main() -> None:
    parser = argparse.ArgumentParser(description="Writes the fp32 weights of an engine's checkpoint.")
    parser.add_argument("checkpoint_dir", help="the folder given to save_checkpoint")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("-t", "--tag", help="by default, the latest")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**vars(parser.parse_args()))
    except _native.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    _main()
else:  # The package leaves this module unimported, so that it can run as a program.
    _lacking.cover(sys.modules[__name__])
