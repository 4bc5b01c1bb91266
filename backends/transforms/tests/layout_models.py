"""Small convolutional models whose layouts no local rule gets right. Each returns a module and its inputs."""

import torch
import torch.nn.functional as F
from torch import nn

from etnpu.exir.tests.toy import Net, param


def image():
    return (torch.randn(1, 8, 6, 10),)


def conv(inputs=8, outputs=8, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def between_convs(middle, **parts):
    return Net(lambda m, x: m.last(middle(m, m.first(x))), first=conv(), last=conv(), **parts).eval()


def convnext_block():
    def block(m, x):
        y = m.down(F.gelu(m.up(m.norm(m.depthwise(x).permute(0, 2, 3, 1)))))
        return x + (y * m.gain).permute(0, 3, 1, 2)

    layers = {"depthwise": conv(groups=8), "norm": nn.LayerNorm(8), "up": nn.Linear(8, 16), "down": nn.Linear(16, 8)}
    return between_convs(block, gain=param(8), **layers), image()


def channel_layer_norm():
    def norm(m, x):
        x = x - x.mean(1, keepdim=True)
        return x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-3) * m.gain

    return between_convs(norm, gain=param(8, 1, 1)), image()


def residual_trunk():
    def trunk(m, x):
        for layer in m.layers:
            x = torch.relu(x + layer(x))
        return x

    return Net(trunk, layers=nn.ModuleList(conv() for _ in range(4))), image()


def conv_gru():
    def two_steps(m, x, state):
        for _ in range(2):
            update, reset = m.gates(torch.cat([x, state], 1)).sigmoid().chunk(2, 1)
            state = (1 - update) * state + update * m.candidate(torch.cat([x, reset * state], 1)).tanh()
        return state

    return Net(two_steps, gates=conv(16, 16), candidate=conv(16, 8)), image() + image()


def channel_shuffle():
    def unit(m, x):
        kept, changed = x.chunk(2, 1)
        joined = torch.cat([kept, m.branch(changed).tanh()], 1)
        return joined.view(1, 2, 4, 6, 10).transpose(1, 2).reshape(x.shape)

    return between_convs(unit, branch=conv(4, 4)), image()


def vector_scale():
    def scale(m, x):
        return torch.sigmoid(x.permute(0, 2, 3, 1) * m.gain).permute(0, 3, 1, 2)

    return between_convs(scale, gain=param(8)), image()
