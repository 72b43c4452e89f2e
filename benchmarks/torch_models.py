"""The benchmark's models in PyTorch, layer for layer as in Keras."""

from collections.abc import Callable

import torch
from torch import nn

from hvdtrain.tools.bench.models import (
    BLOCKS,
    CLASSES,
    CONTEXT,
    DECODERS,
    EMBEDDING,
    FEATURES,
    HEADS,
    TOKENS,
    VOCABULARY,
    WIDTH,
    WORDS,
)


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


def _relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def _mnist() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), _relu(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), _relu(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(7 * 7 * 64, 1024), _relu(), nn.Dropout(0.4), nn.Linear(1024, CLASSES)),
    )


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2), nn.BatchNorm2d(outputs))


def _resnet50() -> nn.Module:
    """Unlike torchvision's, Keras's strides in the first convolution of a block, and has biases."""
    layers, channels = [_normed(3, 64, 7, 2), _relu(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            branch = nn.Sequential(
                *(_normed(channels, width, 1, stride), _relu(), _normed(width, width, 3), _relu()),
                _normed(width, 4 * width, 1),
            )
            layers += [_Residual(branch, None if block else _normed(channels, 4 * width, 1, stride)), _relu()]
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def _deep() -> nn.Module:
    branches = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)) for _ in range(BLOCKS))
    return nn.Sequential(*map(_Residual, branches), nn.Linear(WIDTH, CLASSES))


def _embedding() -> nn.Module:
    return nn.Sequential(
        *(nn.Embedding(VOCABULARY, EMBEDDING, sparse=True), nn.Flatten()),
        *(nn.Linear(TOKENS * EMBEDDING, 512), _relu(), nn.Linear(512, 256), _relu(), nn.Linear(256, CLASSES)),
    )


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.join = nn.Linear(FEATURES, 3 * FEATURES), nn.Linear(FEATURES, FEATURES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.join(heads.transpose(1, 2).flatten(2))


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(WORDS, FEATURES))
        self.positions = nn.Parameter(torch.zeros(CONTEXT, FEATURES))
        self.body = nn.Sequential()
        for _ in range(DECODERS):
            dense = nn.Linear(FEATURES, 4 * FEATURES), nn.GELU(), nn.Linear(4 * FEATURES, FEATURES)
            self.body.append(_Residual(nn.Sequential(nn.LayerNorm(FEATURES), _Attention())))
            self.body.append(_Residual(nn.Sequential(nn.LayerNorm(FEATURES), *dense)))
        self.body.append(nn.LayerNorm(FEATURES))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(self.body(nn.functional.embedding(tokens, self.words) + self.positions), self.words)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "mnist": _mnist,
    "resnet50": _resnet50,
    "deep": _deep,
    "embedding": _embedding,
    "transformer": _Transformer,
}
