"""./run fuzz SECONDS [TARGET...]: runs libFuzzer on each target of tests/fuzz, starting from valid inputs."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from conftest import BUILD, ROOT
from quantized_formats import FORMATS
from random_schemas import PATTERNS, Schemas
from tiny_models import FAMILIES as MODELS
from tiny_models import tiny_config
from tiny_tokenizers import FAMILIES as TOKENIZERS

HERE = Path(__file__).parent
CHECKPOINT = HERE / "checkpoint_v1" / "checkpoints" / "step-2"
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "2", "tool_call_id": "a"},
    {"role": "assistant", "content": "Two"},
]
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "seed": 1, "stop": ["a"], "stream": False}
OPENAI = SAMPLING | {"model": "model", "n": 2, "max_tokens": 3, "logit_bias": {"5": 1}, "presence_penalty": 1}
LANGUAGE = """{% macro m(a, b=2) %}{{ a * b }}{% endmacro %}{% set n = namespace(c=0) %}
{% for x in range(1, 9, 2)|list + [1.5, 'é'] if x is not string %}{% set n.c = n.c + x * 2 // 3 % 4 %}
{{ loop.index0 }}{{ m('ab') }}{% else %}{% endfor %}{{ messages[::-1][0:2]|tojson(indent=2) }}
{{ 'a b'.split(' ', 1)|map('upper')|join('-')|replace('A', 'c') }}{{ strftime_now('%d %b') }}
{{ '%5.2f %r' % (1, 'é') ~ '{0[0]:é^9,}{k!r}'.format([1], k=2)|indent(2)|wordwrap(5)|urlize|striptags }}
{% macro c() %}{{ caller(varargs|batch(2)|list|pprint) }}{% endmacro %}
{% call(a) c(*'ab') %}{{ a }}{% endcall %}
{% for x in [[]] recursive %}{% filter title %}{{ loop(x) }}{% raw %}{{{% endraw %}{% endfilter %}{% endfor %}
{{ messages|groupby('role')|max(attribute=0) }}{{ 'a-b'.rpartition('-')[0].center(5).find('a', 1)|round(-1) }}
{% for m in messages|selectattr('role', 'in', ['user', 'assistant']) %}
{% generation %}{{ m.content|trim|default('') }}{% endgeneration %}{% endfor %}"""


# The first line of each has the markers that choose its formats.
REPLIES = [
    '<tool_call>\n<think>é</think>a<tool_call>{"name": "f", "arguments": {"s": "\\""}}</tool_call>',
    "<tool_call><function=\n<think>a<tool_call>\n<function=f>\n<parameter=list>\n['é', 1]\n</parameter>\n"
    "<parameter=s>\n1\n</function>\n</tool_call>",
    "<tool_call><arg_key>\n<tool_call>f<arg_key>s</arg_key><arg_value>é</arg_value></tool_call>",
    "<|assistant|>called_7\nf\n{}<|assistant|>f\n{}",
    '<|tool_call><|channel>thought\n<|channel>thought a<channel|><|tool_call>call:f{s:<|"|>é<|"|>,n:[1]}',
    "to=functions.<|call|><|channel|>\n<|channel|>analysis<|message|>é<|end|><|start|>assistant "
    "to=functions.f<|channel|>commentary<|message|>{}<|call|>",
    "[TOOL_CALLS][ARGS][THINK]\n[THINK]a[/THINK][TOOL_CALLS]f[CALL_ID]é[ARGS]{}[TOOL_CALLS]f[ARGS]{}",
    "<function_calls>called_7(\n<function_calls>f(s='\\u00e9', n={'a': [None]})</function_calls>",
    '"called_7", "parameters"\n<|python_tag|>{"name": "f", "parameters": {}}; {"name": "é"}',
]


def small(tokenizer):
    """With the merges and their tokens cut down, so that it loads quickly."""
    model = tokenizer["model"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    dropped = {"".join(merge) for merge in merges} - {"".join(m) for m in merges if len("".join(m)) == 2}
    kept = [token for token in model["vocab"] if token not in dropped]
    model["vocab"] = {token: index for index, token in enumerate(kept)}
    model["merges"] = [merge for merge in merges if len("".join(merge)) == 2][:20]
    return tokenizer


def ds_configs():
    yield from (ROOT / "examples").glob("*.json")
    yield b"# Lenient\n{fp16: {enabled: True, loss_scale: 'auto',}, /* c */ steps_per_print: 1e3}"
    nvme = {"device": "nvme", "nvme_path": "/tmp", "buffer_count": 4}
    yield {
        "zero_optimization": {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme},
        "aio": {"block_size": 4096},
    }
    zenflow = {"topk_ratio": 0.1, "update_interval": 4, "select_strategy": "step", "select_interval": 8}
    yield {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "zenflow": zenflow}}
    rule = {"patterns": [".*proj"], "partition_type": "column", "shape": [[1, 2], -1]}
    yield {"tensor_parallel": {"autotp_size": 2, "partition_config": {"layer_specs": [rule]}}}
    cycle = {"cycle_min_lr": 0.1, "cycle_max_lr": 1, "cycle_first_step_size": 3, "decay_step_size": 2}
    yield {
        "train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "scheduler": {"type": "OneCycle", "params": cycle},
    }


def pickles():
    with zipfile.ZipFile(next(HERE.glob("deepspeed_checkpoints/stage3/*/*model_states.pt"))) as archive:
        yield archive.read(next(name for name in archive.namelist() if name.endswith(".pkl")))
    yield from (pickle.dumps({"a": [1, 2**70, 0.5, (b"x", {3})], 4: Path()}, protocol) for protocol in (2, 5))


def archives():
    with tempfile.TemporaryFile() as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("a/data.pkl", "some")
            with archive.open("a/data/0", "w", force_zip64=True) as member:
                member.write(b"bytes")
        file.seek(0)
        yield file.read()


def state_dicts():
    values = torch.arange(24.0)
    tensors = {"a": values.view(2, 3, 4).permute(2, 0, 1), "b": values[3::2], "c": torch.tensor(1)}
    for is_zip in (True, False):
        file = io.BytesIO()
        torch.save(tensors, file, _use_new_zipfile_serialization=is_zip)
        yield file.getvalue()


def quantized_matrices():
    names = {
        torch.float32: "F32",
        torch.float16: "F16",
        torch.bfloat16: "BF16",
        torch.float8_e4m3fn: "F8_E4M3",
    }
    names |= {torch.uint8: "U8", torch.int8: "I8", torch.int32: "I32", torch.int64: "I64"}

    def start(name, tensor):
        return tensor.numpy().tobytes().decode() if "quant_state" in name or name.endswith("shape") else ""

    for config, quantize in FORMATS.values():
        parts, _ = quantize("m", 8, 32)
        tensors = {name: [names[part.dtype], part.shape, start(name, part)] for name, part in parts.items()}
        yield {"quantization_config": config, "tensors": tensors}


def responses():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "a", **CALL["function"]},
        {"type": "function_call_output", "call_id": "a", "output": "2"},
    ]
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    yield SAMPLING | {"input": items, "tools": tools, "reasoning": {"effort": "low"}, "max_output_tokens": 3}
    schema = {"properties": {"a": {"enum": [1, "b"]}, "c": {"type": "array", "items": {"$ref": "#"}}}}
    form = {"type": "json_schema", "name": "a", "schema": schema}
    yield {"input": "a", "text": {"format": form}, "tools": [tools[0] | {"strict": True}]}
    yield {"input": "a", "tools": tools, "tool_choice": {"type": "function", "name": "f"}}
    yield {"input": "a", "instructions": "b", "include": ["message.output_text.logprobs"], "stream": True}


# Each gives files, bytes, or values to write as JSON.
SEEDS = {
    "safetensors": lambda: [
        {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]},
            "b": {"dtype": "BF16", "shape": [16], "data_offsets": [32, 64]},
        },
        b"\2\0\0\0\0\0\0\0{}",
    ],
    "index": lambda: [{"metadata": {}, "weight_map": {"a": "one.safetensors", "b": "x/two.safetensors"}}],
    "tokenizer": lambda: [small(make()) for make in TOKENIZERS.values()],
    "jinja": lambda: [*HERE.glob("io/templates/*"), LANGUAGE.encode()],
    "reply": lambda: REPLIES,
    "ds_config": ds_configs,
    "model_config": lambda: [tiny_config(family).to_dict() for family in MODELS],
    "hostfile": lambda: [b"# Two\r\na slots=2\nb.c slots = 4 max_slots=8|a@b.c:0,2"],
    "manifest": lambda: [
        {
            key: value
            for key, value in json.loads((CHECKPOINT / "manifest.json").read_text()).items()
            if key != "checksum"
        }
    ],
    "pickle": pickles,
    "zip": archives,
    "state_dict": state_dicts,
    "quantized": quantized_matrices,
    "rows": lambda: [
        {"messages": MESSAGES, "tools": TOOLS},
        [{"text": "a"}, {"prompt": "b", "completion": "c"}, {"input_ids": [1, 2], "labels": [-100, 2]}],
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "system": "f"},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        '{"text": "é"}\r\n\r\n{"text": "b"}'.encode("utf-16"),
    ],
    "format": lambda: [
        *(Schemas(seed).document() for seed in range(20)),
        *(pattern.encode() for pattern in PATTERNS),
        b'root ::= term ("+" term){0,3} # Sums\nterm ::= [^a-z\\n]+ | "(" root ")"',
    ],
    "completion": lambda: [
        OPENAI | {"prompt": prompt, "logprobs": 2} for prompt in ("a", ["b", "c"], [[1, 2]])
    ],
    "chat": lambda: [
        OPENAI | {"messages": MESSAGES, "tools": TOOLS, "logprobs": True, "top_logprobs": 2},
        {"messages": MESSAGES, "tools": TOOLS, "tool_choice": "required", "guided_choice": ["a", "b"]},
    ],
    "response": responses,
    "mii": lambda: [SAMPLING | {"prompts": ["a", "b"], "max_new_tokens": 2, "return_full_text": True}],
}


def as_bytes(seed):
    if isinstance(seed, Path):
        return seed.read_bytes()
    return seed if isinstance(seed, bytes) else json.dumps(seed).encode()


def write_inputs(folder, inputs):
    folder.mkdir(parents=True, exist_ok=True)
    files = {folder / f"input-{index}": as_bytes(one) for index, one in enumerate(inputs)}
    for file, contents in files.items():
        file.write_bytes(contents)
    return list(files)


def make_folder(folder, target):
    """What the target finds beside its input."""
    if target == "manifest":
        return shutil.copytree(CHECKPOINT, folder)
    folder.mkdir()
    if target != "tokenizer":
        (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    if target in ("rows", "format", "completion", "chat", "response", "mii"):
        (folder / "tokenizer.json").write_text(json.dumps(TOKENIZERS["llama3"]()))
        shutil.copy(HERE / "io" / "templates" / "reasoning.jinja", folder / "chat_template.jinja")
    return folder


def fuzz(target, seconds):
    """Keeps what it has learned, its log and any finding under the build folder."""
    kept = BUILD / "fuzz" / target
    write_inputs(kept / "corpus", SEEDS[target]())
    limits = [f"-max_total_time={seconds}", "-timeout=25", "-rss_limit_mb=4096", "-print_final_stats=1"]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch, (kept / "log").open("w") as log:
        own = {"SHOAL_FUZZ_TARGET": target, "SHOAL_FUZZ_FOLDER": str(make_folder(Path(scratch, "m"), target))}
        words = [BUILD / "tests" / "fuzzer", *limits, "corpus"]
        passed = subprocess.run(words, cwd=kept, env=os.environ | own, stderr=log).returncode == 0
    print(f"{target}: {'nothing found' if passed else 'a finding'}; see {kept / 'log'}", flush=True)
    return passed


def main(seconds="", *targets):
    if not seconds.isdigit() or int(seconds) == 0 or not set(targets) <= set(SEEDS):
        sys.exit(f"usage: ./run fuzz SECONDS [TARGET...], with any of {', '.join(SEEDS)}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(not all(list(pool.map(lambda target: fuzz(target, seconds), targets or SEEDS))))


if __name__ == "__main__":
    main(*sys.argv[1:])
