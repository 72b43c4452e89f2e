"""ResNet (He et al. 2016) as torchvision and timm build it, with the stride in a block's 3x3 convolution."""

from typing import Any

import keras
from keras import layers

from hvdtrain.workloads.backbones.blocks import convolution, norm, standardised

_BLOCKS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


def resnet(depth: int) -> keras.Model:
    """Its outputs are the four stages, at strides 4, 8, 16 and 32."""
    images = keras.Input((None, None, 3))
    x = standardised(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    x = layers.ReLU()(norm(convolution(x, "conv1", 64, 7, 2), "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    stages = []
    for stage, blocks in enumerate(_BLOCKS[depth]):
        for block in range(blocks):
            x = _bottleneck(x, f"layer{stage + 1}-{block}", 64 * 2**stage, 2 if stage and not block else 1)
        stages.append(x)
    return keras.Model(images, stages, name=f"resnet{depth}")


def _bottleneck(x: Any, name: str, width: int, stride: int) -> Any:
    shortcut = x
    if x.shape[-1] != 4 * width:
        shortcut = norm(convolution(x, f"{name}-downsample-0", 4 * width, 1, stride), f"{name}-downsample-1")
    x = layers.ReLU()(norm(convolution(x, f"{name}-conv1", width, 1), f"{name}-bn1"))
    x = layers.ReLU()(norm(convolution(x, f"{name}-conv2", width, 3, stride), f"{name}-bn2"))
    x = norm(convolution(x, f"{name}-conv3", 4 * width, 1), f"{name}-bn3")
    return layers.ReLU()(layers.Add()([x, shortcut]))
