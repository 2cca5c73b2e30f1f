"""A detector and a U-Net of everyday shapes, which torchvision lacks."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn


def unit(inputs: int, outputs: int, window: int = 1, stride: int = 1, act: type = nn.SiLU) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())


class SplitBlock(nn.Module):
    """Splits the channels, runs pairs of 3×3 convs on one half, and joins every stage."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, *, residual: bool = False) -> None:
        super().__init__()
        self.half_width = half = outputs // 2
        self.residual = residual
        self.first, self.last = unit(inputs, outputs), unit((2 + depth) * half, outputs)
        self.pairs = nn.ModuleList(
            nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).split(self.half_width, 1))
        for pair in self.pairs:
            parts.append(pair(parts[-1]) + parts[-1] if self.residual else pair(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """The size and structure of YOLOv8s, up to its three raw maps."""

    def __init__(self) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> nn.Module:
            return nn.Sequential(
                unit(width // 2, width, 3, 2), SplitBlock(width, width, depth, residual=True)
            )

        def heads(hidden: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(unit(width, hidden, 3), unit(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1))
                for width in (128, 256, 512)
            )

        self.p3 = nn.Sequential(unit(3, 32, 3, 2), stage(64, 1), stage(128, 2))
        self.p4, self.p5 = stage(256, 2), stage(512, 1)
        self.narrow, self.pool, self.widen = unit(512, 256), nn.MaxPool2d(5, 1, 2), unit(1024, 512)
        self.up, self.up4, self.up3 = nn.Upsample(scale_factor=2), SplitBlock(768, 256), SplitBlock(384, 128)
        self.halve3, self.halve4 = unit(128, 128, 3, 2), unit(256, 256, 3, 2)
        self.down4, self.down5 = SplitBlock(384, 256), SplitBlock(768, 512)
        self.boxes, self.classes = heads(64, 64), heads(128, 80)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        p4 = self.p4(p3 := self.p3(x))
        pools = [self.narrow(self.p5(p4))]
        for _ in range(3):
            pools.append(self.pool(pools[-1]))
        p5 = self.widen(torch.cat(pools, 1))
        p4 = self.up4(torch.cat([self.up(p5), p4], 1))
        p3 = self.up3(torch.cat([self.up(p4), p3], 1))
        p4 = self.down4(torch.cat([self.halve3(p3), p4], 1))
        p5 = self.down5(torch.cat([self.halve4(p4), p5], 1))
        levels = zip((p3, p4, p5), self.boxes, self.classes, strict=True)
        return tuple(torch.cat([boxes(level), classes(level)], 1) for level, boxes, classes in levels)


class UNet(nn.Module):
    """Five levels of 32 to 512 channels, with transposed convs on the way up."""

    def __init__(self) -> None:
        super().__init__()

        def pair(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(
                unit(inputs, outputs, 3, act=nn.ReLU), unit(outputs, outputs, 3, act=nn.ReLU)
            )

        self.down = nn.ModuleList(pair(*widths) for widths in pairwise((3, 32, 64, 128, 256, 512)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in (256, 128, 64, 32))
        self.join = nn.ModuleList(pair(2 * width, width) for width in (256, 128, 64, 32))
        self.pool, self.out = nn.MaxPool2d(2), nn.Conv2d(32, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(self.pool(skips[-1])))
        x = skips.pop()
        for up, join in zip(self.up, self.join, strict=True):
            x = join(torch.cat([skips.pop(), up(x)], 1))
        return self.out(x)
