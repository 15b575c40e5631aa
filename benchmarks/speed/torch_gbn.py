"""The speed baseline: one GBN training step (the paper's Algorithm 2) in careful eager PyTorch.

Channels-last, no redundant forward pass, gates skipped while attacking a fixed branch.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GBN(nn.Module):
    def __init__(self, channels: int, side: int, conv_gate: bool = False) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.BatchNorm2d(channels) for _ in range(4))
        if conv_gate:
            self.gate = nn.Sequential(
                nn.Conv2d(channels, channels, 3, 1, 1, bias=False),
                nn.ReLU(),
                nn.Conv2d(channels, 2 * channels, 3, 2, 1, bias=False),
                nn.ReLU(),
                nn.Flatten(),
                nn.Linear(2 * channels * (side // 2) ** 2, 4),
            )
        else:
            self.gate = nn.Sequential(
                nn.Flatten(), nn.Linear(channels * side * side, 512), nn.ReLU(), nn.Linear(512, 4)
            )

    def forward(self, x: Tensor, domain: int | None, gate_logits: list[Tensor] | None) -> Any:
        if domain is None:
            weights = self.gate(x).softmax(1)[:, :, None, None, None]
            return sum(weights[:, k] * branch(x) for k, branch in enumerate(self.branches))
        if gate_logits is not None:
            gate_logits.append(self.gate(x.detach()))
        return self.branches[domain](x)


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(1, 6, 5), GBN(6, 24, conv_gate=True)
        self.conv2, self.norm2 = nn.Conv2d(6, 16, 5), GBN(16, 8)
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(256, 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, 10),
        )

    def forward(self, x: Tensor, *route: Any) -> Tensor:
        x = F.max_pool2d(self.norm1(self.conv1(x), *route).relu(), 2)
        x = F.max_pool2d(self.norm2(self.conv2(x), *route).relu(), 2)
        return self.head(x)


class Block(nn.Module):
    def __init__(self, before: int, channels: int) -> None:
        super().__init__()
        stride, side = channels // before, 512 // channels
        self.conv1, self.norm1 = (
            nn.Conv2d(before, channels, 3, stride, 1, bias=False),
            GBN(channels, side),
        )
        self.conv2, self.norm2 = (
            nn.Conv2d(channels, channels, 3, 1, 1, bias=False),
            GBN(channels, side),
        )
        self.skip = (
            nn.Identity() if stride == 1 else nn.Conv2d(before, channels, 1, stride, bias=False)
        )

    def forward(self, x: Tensor, *route: Any) -> Tensor:
        y = self.norm1(self.conv1(x), *route).relu()
        return (self.norm2(self.conv2(y), *route) + self.skip(x)).relu()


class ResNet20(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [16] * 4 + [32] * 3 + [64] * 3
        self.conv, self.norm = nn.Conv2d(3, 16, 3, 1, 1, bias=False), GBN(16, 32, conv_gate=True)
        self.blocks = nn.ModuleList(Block(a, b) for a, b in pairwise(widths))
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor, *route: Any) -> Tensor:
        x = self.norm(self.conv(x), *route).relu()
        for block in self.blocks:
            x = block(x, *route)
        return self.head(x.mean((2, 3)))


def l1_step(x: Tensor, delta: Tensor, grad: Tensor, radius: float, size: float) -> Tensor:
    moved = x + delta
    grad = (grad * ~((grad > 0) & (moved >= 1) | (grad < 0) & (moved <= 0))).flatten(1)
    k = int(torch.randint(5, 21, ()))
    top = grad.abs().topk(k, 1).indices
    flat = delta.flatten(1).scatter_add(1, top, grad.gather(1, top).sign() * size / k)
    ordered = flat.abs().sort(1, descending=True).values
    shrink = (
        ((ordered.cumsum(1) - radius) / torch.arange(1, flat.shape[1] + 1, device=x.device))
        .amax(1, True)
        .relu()
    )
    return (flat.sign() * (flat.abs() - shrink).relu()).view(x.shape)


def l2_step(x: Tensor, delta: Tensor, grad: Tensor, radius: float, size: float) -> Tensor:
    image_axes: Any = (1, 2, 3)
    delta = delta + size * F.normalize(grad, dim=image_axes, eps=1e-20)
    return delta * (radius / torch.linalg.vector_norm(delta, dim=(1, 2, 3), keepdim=True)).clamp(
        max=1
    )


def linf_step(x: Tensor, delta: Tensor, grad: Tensor, radius: float, size: float) -> Tensor:
    return (delta + size * grad.sign()).clamp(-radius, radius)


def attack(
    model: nn.Module, x: Tensor, y: Tensor, domain: int, radius: float, size: float, steps: int
) -> Tensor:
    step, delta = (l1_step, l2_step, linf_step)[domain - 1], torch.zeros_like(x)
    for _ in range(steps):
        inputs = (x + delta).contiguous(memory_format=torch.channels_last).requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(model(inputs, domain, None), y), inputs)
        delta = (x + step(x, delta, grad, radius, size)).clamp(0, 1) - x
    return x + delta


def train_step(
    model: nn.Module,
    optimizer: Any,
    x: Tensor,
    y: Tensor,
    attacks: list[tuple[float, float, int]],
    bfloat16: bool,
) -> None:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=bfloat16):
        model.eval()
        batches = [x] + [
            attack(model, x, y, k + 1, *settings) for k, settings in enumerate(attacks)
        ]
        model.train()
        loss: Any = 0
        for domain, batch in enumerate(batches):
            gate_logits: list[Tensor] = []
            loss += F.cross_entropy(model(batch, domain, gate_logits), y)
            loss += sum(
                F.cross_entropy(logits, torch.full_like(y, domain)) for logits in gate_logits
            )
    optimizer.zero_grad()
    (loss / 4).backward()
    optimizer.step()


def stepper(
    name: str,
    images: Any,
    labels: Any,
    attacks: list[tuple[float, float, int]],
    bfloat16: bool,
    device: str,
) -> Callable[[], Any]:
    """A function that makes one step on channels-last NumPy `images`, and waits for it."""
    model: Any = {"lenet": LeNet, "resnet20": ResNet20}[name]()
    model = model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.8)
    x, y = (
        torch.from_numpy(images).permute(0, 3, 1, 2).to(device),
        torch.from_numpy(labels).long().to(device),
    )

    def step() -> Any:
        train_step(model, optimizer, x, y, attacks, bfloat16)
        return next(model.parameters()).sum().item()

    return step
