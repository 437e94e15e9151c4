"""Runs one PyTorch job for the benchmark, and prints its seconds and the bytes that it covered.

The arguments are DEVICE JOB DIRECTORY CHECKPOINT_BYTES, or DEVICE describe.
"""

import os
import sys
import time
from pathlib import Path

try:
    import torch
    import numpy  # noqa: F401. safetensors needs it for saving, and would fail only then.
    import safetensors.torch
    from torch import nn
except ImportError as error:
    sys.exit(f"{sys.executable} lacks {error.name}. Install torch, numpy and safetensors, or name another Python with -python.")

IMAGE_SHAPE = (3, 192, 192)
GPU_BATCH, CPU_BATCH = 250, 4
MAX_WORKERS = 12
CHECKPOINT_TENSORS = 64


def describe(device):
    if device.type == "cpu":
        return f"the CPU in place of a GPU, and PyTorch {torch.__version__}"
    if not torch.cuda.is_available():
        reason = "finds no CUDA GPU" if torch.version.cuda else "was built without CUDA"
        sys.exit(f"PyTorch {torch.__version__} {reason}. To try the jobs without a GPU, add -device=cpu -scale=0.001.")
    return f"{torch.cuda.get_device_name(device)} and PyTorch {torch.__version__}"


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, width, 1), nn.ReLU(inplace=True),
            convolution(width, width, 3, stride), nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1))
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet50():
    """This is torchvision's network. It is written out so that the jobs do not need that package."""
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, stride if block == 0 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Images(torch.utils.data.Dataset):
    def __init__(self, root):
        self.paths = sorted(os.path.join(top, name) for top, _, names in os.walk(root) for name in names)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        with open(self.paths[i], "rb") as file:
            return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8).view(IMAGE_SHAPE)


# Each job below prepares the device, and returns the function to time.


def load_model(device, root, _):
    def load():
        total = 0
        for shard in sorted(root.iterdir()):
            for tensor in safetensors.torch.load_file(shard, device=str(device)).values():
                tensor.max()  # On the CPU, a tensor is only mapped until something reads it.
                total += tensor.nbytes
        return total

    torch.ones(1 << 20, dtype=torch.int32).to(device).max()
    return load


def train(device, root, _):
    on_gpu = device.type == "cuda"
    batch_size = GPU_BATCH if on_gpu else CPU_BATCH
    net = resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.001)

    def step(batch):
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            images = batch.to(device, non_blocking=True).to(memory_format=torch.channels_last) / 255
            loss = net(images).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return batch.nbytes

    def epoch():
        # Workers that are not forked would import this program again, and it is not a file.
        batches = torch.utils.data.DataLoader(
            Images(root), batch_size, shuffle=True, pin_memory=on_gpu,
            num_workers=min(MAX_WORKERS, len(os.sched_getaffinity(0))), multiprocessing_context="fork")
        return sum(step(batch) for batch in batches)

    step(torch.randint(256, (batch_size, *IMAGE_SHAPE), dtype=torch.uint8))  # The first step loads the GPU's kernels.
    return epoch


def checkpoint(save, name):
    def prepare(device, root, size):
        state = {f"layer{i}": torch.randn(size // CHECKPOINT_TENSORS // 4, device=device) for i in range(CHECKPOINT_TENSORS)}

        def write():
            save(state, root / name)
            return sum(tensor.nbytes for tensor in state.values())

        return write

    return prepare


JOBS = {
    "load-model": load_model,
    "train": train,
    "torch-save": checkpoint(torch.save, "checkpoint.pt"),
    "safetensors-save": checkpoint(safetensors.torch.save_file, "checkpoint.safetensors"),
}


def wait_for(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def main(device_name, job, root=None, size=0):
    device = torch.device(device_name)
    if job == "describe":
        print(describe(device))
        return
    work = JOBS[job](device, Path(root), int(size))
    wait_for(device)
    start = time.perf_counter()
    total = work()
    wait_for(device)
    print(time.perf_counter() - start, total)


main(*sys.argv[1:])
