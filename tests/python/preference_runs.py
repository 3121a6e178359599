"""Preference data for a tiny model, and the runs of TRL's trainers and of `shoal train` on it."""

import functools
import json
import random
import shutil
import string
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import peft
import reference
import tokenizers
import transformers
import trl
from runs import Run, shoal
from tiny_models import VOCABULARY, _built_once, tiny_model, write_rows

ADAMW = {"lr": 2e-3, "betas": [0.8, 0.97], "eps": 1e-4, "weight_decay": 0}
CLIPPING = 0.7
BATCH = 6

# The names of Shoal's metrics in TRL's logs.
METRICS = {
    "dpo": {"reward_accuracy": "rewards/accuracies"},
    "kto": {"kl": "kl"},
}
REWARDS = {
    "reward_margin": "rewards/margins",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
}


@_built_once
def text_model(folder, family, **overrides):
    """A tiny model whose tokens are single characters."""
    shutil.copytree(tiny_model(family, **overrides), folder, dirs_exist_ok=True)
    tokens = ["<pad>", "<unk>", "<eos>", *string.printable][:VOCABULARY]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.save_pretrained(folder)


def rows_for(objective, count, seed):
    """Good and bad replies share two of their letters, so training also moves KTO's baseline."""
    generator = random.Random(seed)

    def text(letters, most):
        return "".join(generator.choices(letters, k=generator.randint(1, most)))

    rows = []
    for index in range(count):
        prompt, good, bad = text(string.digits, 11), text("abcde", 9), text("abxyz", 7)
        label = index % 3 > 0
        if objective == "dpo":
            rows.append({"prompt": prompt, "chosen": good, "rejected": bad})
        else:
            rows.append({"prompt": prompt, "completion": good if label else bad, "label": label})
    return rows


@dataclass(frozen=True)
class Job:
    """Two steps an epoch, of which the second is short."""

    objective: str
    family: str = "llama_tied"
    adapter: Path | None = None
    steps: int = 5
    seq_len: int = 64
    more_eval_rows: tuple = ()  # Of KTO: each a prompt and a desirable completion.
    evaluates_pairs: bool = False  # Whether KTO is evaluated on rows of DPO.

    @property
    def model(self):
        return text_model(self.family)

    @property
    def settings(self):
        weights = {"desirable_weight": 0.8, "undesirable_weight": 1.5} if self.objective == "kto" else {}
        return {"beta": 0.3} | weights

    @property
    def rows(self):
        return rows_for(self.objective, 11, seed=0)

    @property
    def eval_rows(self):
        if self.evaluates_pairs:
            return rows_for("dpo", BATCH // 2, seed=1)
        more = [{"prompt": prompt, "completion": text, "label": True} for prompt, text in self.more_eval_rows]
        return rows_for(self.objective, 5 - len(more), seed=1) + more


@dataclass
class Answer:
    rows: list  # In the order in which TRL took them.
    trajectory: reference.Trajectory
    metrics: list = field(default_factory=list)  # For each step, under Shoal's names.


@functools.cache
def trl_answer(job):
    """Trains with TRL, with each step in one micro-batch."""
    config_class, trainer_class = {
        "dpo": (trl.DPOConfig, trl.DPOTrainer),
        "kto": (trl.KTOConfig, trl.KTOTrainer),
    }[job.objective]
    model = reference.load(job.model, job.adapter)
    start = reference.saved_weights(model)
    with tempfile.TemporaryDirectory() as scratch:
        config = config_class(
            scratch,
            **job.settings,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="sequential",
            max_steps=job.steps,
            max_length=job.seq_len,
            learning_rate=ADAMW["lr"],
            adam_beta1=ADAMW["betas"][0],
            adam_beta2=ADAMW["betas"][1],
            adam_epsilon=ADAMW["eps"],
            lr_scheduler_type="constant",
            max_grad_norm=CLIPPING,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=1,
            per_device_eval_batch_size=BATCH,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        numbered = [row | {"number": number} for number, row in enumerate(job.rows)]
        trainer = trainer_class(
            model,
            None if isinstance(model, peft.PeftModel) else reference.load(job.model),
            config,
            train_dataset=datasets.Dataset.from_list(numbered),
            eval_dataset=datasets.Dataset.from_list(job.eval_rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(job.model),
        )
        order = list(trainer.train_dataset["number"])  # KTO shuffles once.
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    logs = [{} for _ in range(job.steps)]
    for log in trainer.state.log_history:
        logs[log["step"] - 1] |= log
    names = {"loss": "loss"} | METRICS[job.objective] | REWARDS
    names |= {f"eval_{ours}": f"eval_{theirs}" for ours, theirs in names.items()}
    return Answer(
        [job.rows[number] for number in order],
        reference.Trajectory(
            start,
            reference.saved_weights(model),
            [log["loss"] for log in logs],
            [log["grad_norm"] for log in logs],
        ),
        [{ours: log[theirs] for ours, theirs in names.items() if theirs in log} for log in logs],
    )


def arguments(folder, job, layout, *flags, rows=None, offload=None, steps=None):
    """The command line for a run in `folder`/out, in fp32 unless the flags say not."""
    folder.mkdir(exist_ok=True)
    steps = job.steps if steps is None else steps
    config = layout.config(BATCH) | {"optimizer": {"type": "AdamW", "params": ADAMW}}
    if "--batch-tokens" in flags:
        config = {key: value for key, value in config.items() if not isinstance(value, int)}
    config["zero_optimization"] |= offload or {}
    (folder / "ds_config.json").write_text(json.dumps(config | {"gradient_clipping": CLIPPING}))
    words = ["train", "--objective", job.objective, "--model", job.model, "--output", folder / "out"]
    words += ["--data", write_rows(folder / "train.jsonl", rows or job.rows), "--steps", steps]
    words += ["--eval-data", write_rows(folder / "eval.jsonl", job.eval_rows), "--eval-every", 1]
    words += ["--config", folder / "ds_config.json", "--ranks", layout.ranks, "--seq-len", job.seq_len]
    for name, value in job.settings.items():
        words += [f"--{name}", value]
    return [*words, *(["--adapter", job.adapter] if job.adapter else []), *flags]


def train(folder, job, layout, *flags, env=None, exit_code=0, **options):
    words = arguments(folder, job, layout, *flags, **options)
    return Run(folder / "out", shoal(*words, env=env, exit_code=exit_code))
