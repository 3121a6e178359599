"""SIZE MODEL...: each live model, cut among SIZE ranks by each source of plans, against the whole one."""

import json
import logging
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from comparing import assert_close, assert_same_change, copy_of, report
from transformers import AutoConfig, AutoModelForCausalLM

import shoal as deepspeed

SIZE = int(sys.argv[1])
RULES = [
    {"patterns": [r".*\.(o_proj|down_proj|c_proj)\.weight$"], "partition_type": "row"},
    {"patterns": [r".*\.(0|1)\.mlp\.up_proj"], "partition_type": "skip"},  # So the MLP gathers and slices.
    {"patterns": [r".*(_proj|c_attn|c_fc)\.weight$"], "partition_type": "column"},
]
SOURCES = {"config": "partition_config", "model": "tp_plan", "names": "the names of the layers"}

notes = []
deepspeed.logger.handlers = [type("Notes", (logging.Handler,), {"emit": lambda _, one: notes.append(one)})()]


def choose_source(model, source):
    """Returns the keys that the config's tensor_parallel section needs."""
    notes.clear()
    if source == "names" or not model._tp_plan:
        model._tp_plan, model.config.model_type = {}, "unheard_of"
    return {"partition_config": {"layer_specs": RULES}} if source == "config" else {}


def assert_was_cut(model, whole, source):
    assert dist.get_rank() > 0 or SOURCES[source] in notes[0].getMessage().splitlines()[0]
    assert model.num_parameters() < 0.9 * whole.num_parameters()


def check_inference(folder, source, construction):
    whole = AutoModelForCausalLM.from_pretrained(folder)
    if construction is None:
        model, checkpoint = AutoModelForCausalLM.from_pretrained(folder), None
    else:
        with construction:
            model, checkpoint = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)), folder
        assert all(parameter.is_meta for parameter in model.parameters())
    if source == "names" and checkpoint:
        checkpoint = f"list-{dist.get_rank()}.json"
        Path(checkpoint).write_text(json.dumps({"checkpoints": [f"{folder}/model.safetensors"]}))
    section = {"tp_size": SIZE} | choose_source(model, source)
    engine = deepspeed.init_inference(
        model, tensor_parallel=section, dtype=torch.float32, checkpoint=checkpoint
    )
    assert_was_cut(model, whole, source)
    ids = torch.tensor([[96, 0, 70, 41, 48, 49], [1, 31, 32, 64, 65, 90]])
    assert_close(engine(ids).logits, whole(ids).logits.detach())
    asked = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(engine.generate(ids, **asked), whole.generate(ids, **asked))
    return engine


def check_training(folder, source, stage, lora=False, stowed=False):
    def load():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(folder).train()
        adapter = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
        wrapped = peft.get_peft_model(model, adapter) if lora else model
        return model, wrapped, torch.optim.AdamW(wrapped.parameters(), lr=0.01, eps=1e-4)

    (whole, plain, plain_optimizer), (model, wrapped, optimizer) = load(), load()
    start = copy_of(plain.named_parameters())
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.5,
        "zero_optimization": {"stage": stage},
    }
    config["tensor_parallel"] = choose_source(model, source)
    deepspeed.zero.Init(module=model, enabled=stowed)
    deepspeed.tp_model_init(model, tp_size=SIZE, dtype=torch.float32)
    engine, *_ = deepspeed.initialize(model=wrapped, optimizer=optimizer, config=config)
    assert_was_cut(model, whole, source)
    for batch in torch.randint(97, (2, dist.get_world_size() // SIZE, 2, 9)):
        own = batch[dist.get_rank() // SIZE]
        engine.backward(engine(input_ids=own, labels=own).loss)
        engine.step()
        plain(input_ids=batch.flatten(0, 1), labels=batch.flatten(0, 1)).loss.backward()
        assert_close(
            engine.get_global_grad_norm(), torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5).item()
        )
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    trained = engine._consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        assert_same_change({name: trained[name] for name in start}, copy_of(plain.named_parameters()), start)
    return engine


def check_a_cut_model_is_not_spoiled(engine):
    weight = engine.module.model.layers[0].mlp.down_proj.weight
    with deepspeed.zero.GatheredParameters(weight):
        share = weight.detach().clone()
    with (
        pytest.raises(ValueError, match="safe_set_full_fp32_param"),
        deepspeed.zero.GatheredParameters(weight, modifier_rank=0),
    ):
        pass
    with pytest.raises(ValueError, match="cannot get another engine"):
        deepspeed.initialize(model=engine, config=engine.config)
    engine.destroy()
    with pytest.raises(ValueError, match="cannot get another engine"):
        deepspeed.init_inference(engine.module, mp_size=SIZE)
    with deepspeed.zero.GatheredParameters(weight):
        assert torch.equal(weight, share)


def check_ranks_stay_in_step(folder):
    torch.manual_seed(dist.get_rank())
    engine = deepspeed.init_inference(AutoModelForCausalLM.from_pretrained(folder), mp_size=SIZE)
    assert engine.dtype == torch.float16
    with pytest.raises(ValueError, match="different batches"):
        engine(torch.tensor([[1, dist.get_rank()]]))
    with pytest.raises(IndexError):
        engine(torch.tensor([[1, 97]]))
    own = engine.generate(torch.tensor([[1, 2]]), do_sample=True, min_new_tokens=8, max_new_tokens=8)
    sampled = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    deepspeed.comm.all_gather(sampled, own)
    assert torch.equal(own, sampled[dist.get_rank() // SIZE * SIZE])


def main():
    transformers.logging.disable_progress_bar()
    deepspeed.init_distributed()
    for turn, folder in enumerate(sys.argv[2:]):
        config = AutoConfig.from_pretrained(folder)
        sources = [one for one in SOURCES if one != "model" or config.base_model_tp_plan]
        meta = [deepspeed.OnDevice(torch.float16), torch.device("meta")]
        if hasattr(config, "num_experts_per_tok"):
            meta = []  # Only from_pretrained knows how the stored experts become the model's stacks.
        for index, source in enumerate(sources):
            for construction in (None, *meta):
                check_inference(folder, source, construction)
            check_training(folder, source, stage=(turn + index) % 4)
        if turn == 0:
            check_training(folder, "model", stage=3, lora=True)
            check_a_cut_model_is_not_spoiled(check_training(folder, "model", stage=3, stowed=True))
            check_ranks_stay_in_step(folder)
        report(folder)
    dist.destroy_process_group()


main()
