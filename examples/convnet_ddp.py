"""A convolutional net under DistributedDataParallel.

stg capture examples/convnet_ddp.py:build --gpus 8 --topology dgx-h100 -o convnet
"""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def build():
    layers, channels = [], 3
    for width in (64, 128, 256, 512, 1024):
        for stride in (2, 1):
            layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    model = DistributedDataParallel(net)
    return model, torch.empty(64, 3, 224, 224), torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)
