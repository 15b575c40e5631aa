"""The `fast` training step on ResNet-18 in PyTorch, as the reference for speed."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(before, after, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(after))

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(features)), inplace=True)))
        return F.relu(residual + self.downsample(features), inplace=True)


class ResNet18(nn.Module):
    """On images in [0, 1], with timm's names."""

    def __init__(self, classes: int, stages: int = 4) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.stages, width = [], 64
        for stage in range(stages):
            before, width = width, 64 << stage
            self.stages.append(nn.Sequential(Block(before, width), Block(width, width)))
            self.add_module(f"layer{stage + 1}", self.stages[-1])
        self.fc = nn.Linear(width, classes)
        self.register_buffer("pixels", torch.tensor([MEAN, DEVIATION]).view(2, 3, 1, 1), False)

    def forward(self, images: Tensor) -> Tensor:
        mean, deviation = self.get_buffer("pixels")
        features = ((images - mean) / deviation).contiguous(memory_format=torch.channels_last)
        features = F.max_pool2d(F.relu(self.bn1(self.conv1(features)), inplace=True), 3, 2, 1)
        for stage in self.stages:
            features = stage(features)
        return self.fc(features.mean((2, 3))).float()


def examples(model: nn.Module, x: Tensor, y: Tensor, radii: dict[str, float]) -> Tensor:
    """An eighth stays clean; l1, l2 and linf share the rest as 3, 1 and 3."""
    eighth, values = len(x) // 8, x[0].numel()
    l1, l2, linf = slice(eighth, 4 * eighth), slice(4 * eighth, 5 * eighth), slice(5 * eighth, None)
    spike = 0.05 * 10 ** torch.rand(()).item()
    start = x.flatten(1).clone()
    noise = 2 * torch.rand_like(start) - 1
    start[l1] += noise[l1].sign() * spike * ((1 - noise[l1].abs()) * values * spike < radii["l1"])
    start[l2] += noise[l2] * radii["l2"] * math.sqrt(3 / values)
    start[linf] += noise[linf] * radii["linf"]
    start = start.clamp_(0, 1).requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(model(start.view_as(x)), y), start)
    moved = start.detach()
    slope *= torch.where(slope > 0, moved < 1, moved > 0)
    count = int(radii["l1"] / spike)
    steepest = slope[l1].abs().topk(count, sorted=False).indices
    moved[l1].scatter_add_(1, steepest, slope[l1].gather(1, steepest).sign() * spike)
    moved[l2] += radii["l2"] * F.normalize(slope[l2], eps=1e-30)
    moved[linf] += radii["linf"] * slope[linf].sign()
    return moved.clamp_(0, 1).view_as(x)


def stepper(
    images: Any, labels: Any, radii: dict[str, float], stages: int, bfloat16: bool, device: str
) -> Callable[[], Any]:
    """A function that makes one step on channels-last NumPy `images`, and waits for it."""
    model: Any = ResNet18(int(labels.max()) + 1, stages)
    model = model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05, fused=True)
    x = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().to(device)
    y = torch.from_numpy(labels).long().to(device)

    def step() -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            attacked = examples(model.eval(), x, y, radii)
            loss = F.cross_entropy(model.train()(attacked), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return model.fc.bias.sum().item()

    return step
