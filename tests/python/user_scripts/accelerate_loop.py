"""A plain loop on accelerate, for 2 ranks, 2 micro-batches a step and clipping at 0.5."""

import torch
from accelerate import Accelerator, PartialState
from comparing import assert_same_change, copy_of, report
from torch import nn

import shoal

torch.manual_seed(0)
ROWS = torch.utils.data.TensorDataset(torch.randn(48, 7), torch.randn(48, 3))


def make_job():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(7, 19), nn.Tanh(), nn.Linear(19, 11), nn.LayerNorm(11), nn.Linear(11, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    return model, optimizer


def train_plainly():
    model, optimizer = make_job()
    for inputs, targets in torch.utils.data.DataLoader(ROWS, batch_size=12):
        nn.functional.mse_loss(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(accelerator, model, optimizer, batches):
    for inputs, targets in batches:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()


def main():
    PartialState(cpu=True)  # Without a GPU, accelerate would otherwise count one rank.
    accelerator = Accelerator()
    start, expected = copy_of(make_job()[0].state_dict()), train_plainly()
    model, optimizer, loader = accelerator.prepare(
        *make_job(), torch.utils.data.DataLoader(ROWS, batch_size=3)
    )
    assert type(model) is shoal.DeepSpeedEngine and model.world_size == 2
    batches = list(loader)
    train(accelerator, model, optimizer, batches[:4])
    accelerator.save_state("halfway")
    for _ in range(2):
        train(accelerator, model, optimizer, batches[4:])
        assert model.global_steps == 4
        accelerator.save_model(model, "trained", safe_serialization=False)
        accelerator.wait_for_everyone()
        assert_same_change(torch.load("trained/pytorch_model.bin"), expected, start)
        accelerator.load_state("halfway")
    report(f"stage {model.zero_optimization_stage()}")
    accelerator.end_training()


main()
