"""What the scripts of this folder share."""

import os

import torch


def report(case):
    if os.environ.get("RANK", "0") == "0":
        print(f"\npassed {case}", flush=True)


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(
        torch.as_tensor(found), torch.as_tensor(expected), rtol=tolerance, atol=tolerance / 10
    )


def assert_same_change(found, expected, start, tolerance=1e-3):
    """Compares how far training moved the weights, since the weights themselves barely differ."""
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    error = sum((found[name].double() - expected[name]).square().sum() for name in expected)
    change = sum((expected[name].double() - start[name]).square().sum() for name in expected)
    assert change > 0 and (error / change).sqrt() <= tolerance, f"off by {(error / change).sqrt():.2e}"


def copy_of(weights):
    return {name: tensor.detach().clone() for name, tensor in dict(weights).items()}
