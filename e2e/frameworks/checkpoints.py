"""Saves or loads one checkpoint of 256 MiB: checkpoints.py FORMAT save|load PATH [RANK RENDEZVOUS_FILE]."""

import sys

import safetensors.torch
import torch
import torch.distributed
import torch.distributed.checkpoint

TENSORS, ELEMENTS = 16, 4 << 20
kind, action, path = sys.argv[1:4]
want = {f"layer{i}": torch.arange(ELEMENTS, dtype=torch.int32) * (i + 1) for i in range(TENSORS)}

if kind == "distributed":
    torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[5]}", rank=int(sys.argv[4]), world_size=2)


def save():
    if kind == "safetensors":
        safetensors.torch.save_file(want, path)
    elif kind == "torch":
        torch.save(want, path)
    else:
        torch.distributed.checkpoint.save(want, checkpoint_id=path)


def load():
    if kind == "safetensors":
        return safetensors.torch.load_file(path)
    if kind == "torch":
        return torch.load(path)
    state = {name: torch.zeros_like(tensor) for name, tensor in want.items()}
    torch.distributed.checkpoint.load(state, checkpoint_id=path)
    return state


if action == "save":
    save()
else:
    got = load()
    assert got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)

if kind == "distributed":
    torch.distributed.destroy_process_group()
