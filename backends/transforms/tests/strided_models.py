"""Functions of a 4 x 8 tensor that read and write strided views."""

import torch


def channels_last(x):
    return x.view(1, 4, 2, 4).contiguous(memory_format=torch.channels_last)


READS = {
    "reshape": lambda x: x.as_strided((2, 16), (16, 1)),
    "transpose": lambda x: x.as_strided((8, 4), (1, 8)),
    "keywords": lambda x: torch.as_strided(input=x, stride=(4, 1), size=(2, 4), storage_offset=8),
    "copy": lambda x: torch.as_strided_copy(x[1:], (2, 4), (4, 1), storage_offset=3),
    "expanded": lambda x: x.as_strided((4, 3, 1, 8), (8, 0, 77, 1)),
    "zero_dim": lambda x: x.as_strided((), (), 13),
    "of_zero_dim": lambda x: x[1, 2].as_strided((3,), (2,)),
    "overlap": lambda x: x.as_strided((7, 8), (4, 1)),
    "interleaved": lambda x: x.as_strided((3, 4), (5, 3), 2),
    "irregular": lambda x: x.as_strided((2, 2, 2, 2, 2), (7, 6, 5, 4, 3)),
    "rank7": lambda x: x.as_strided((2,) * 7, (1, 4, 16, 0, 2, 8, 0)).reshape(8, 16),
    "unfold": lambda x: x.unfold(-1, 4, 2),
    "unfold_copy": lambda x: torch.unfold_copy(x.t(), dimension=0, size=3, step=4),
    "unfold_twice": lambda x: x.unfold(0, 2, 1).unfold(1, 3, 2),
    "of_transpose": lambda x: (x * 2).t().as_strided((4, 4), (8, 1)),
    "of_pointwise_on_transpose": lambda x: (x.t() * 2).as_strided((4, 4), (8, 1)),
    "of_channels_last": lambda x: channels_last(x).as_strided((5, 3), (6, 1)),
    "of_slice": lambda x: x[1:].as_strided((2, 4), (4, 1)),
    "past_the_slice": lambda x: x[1:2, ::2].as_strided((4, 4), (8, 1), 0),
    "of_chunk": lambda x: x.chunk(2, 1)[1].as_strided((3, 6), (8, 1)),
    "of_expand": lambda x: x[:1].expand(4, 8).as_strided((3, 4), (4, 1)),
    "of_copying_reshape": lambda x: x.t().reshape(32).as_strided((3, 4), (7, 1)),
    "chained": lambda x: x.as_strided((24,), (1,), 4).as_strided((2, 4), (4, 1), 2),
    "of_unfold": lambda x: x.unfold(1, 2, 3).as_strided((5,), (3,), 1),
    "then_view": lambda x: x.as_strided((8, 4), (1, 8)).t().view(-1),
    "scatter": lambda x: torch.as_strided_scatter(x, x[:2, :3], (2, 3), (9, 2), 5),
    "scatter_interleaved": lambda x: torch.as_strided_scatter(x, x[:3, :3], (3, 3), (5, 3), 2),
    "scatter_to_transpose": lambda x: x.t().as_strided_scatter(x[0, :4], size=(4,), stride=(9,)),
}


def through_the_view(x):
    y = x * 2
    y.as_strided((4,), (9,)).add_(3)
    return y


def base_after_view(x):
    y = x * 2
    view = y.t().as_strided((7, 8), (4, 1))
    before = view + 0
    y[1:3].neg_()
    return view + before


def assigned(x):
    y = x * 2
    y.as_strided((2, 4), (16, 2), 1)[:, 1:] = x[0, :3]
    return y


def filled_with_overlap(x):
    y = x * 2
    y.as_strided((3, 4), (2, 1), 5).fill_(7)
    return y


def through_unfold(x):
    y = x * 2
    y.unfold(1, 2, 3).mul_(-1)
    return y


def restrided(x):
    y = x * 2
    y.as_strided_((3, 4), (1, 8), 2)
    return y + 1


def a_copy_is_its_own(x):
    y = x * 2
    copy = torch.as_strided_copy(y, (4, 8), (8, 1))
    copy.add_(1)
    return copy * y


_WRITES = through_the_view, base_after_view, assigned, filled_with_overlap, through_unfold, restrided, a_copy_is_its_own
WRITES = {f.__name__: f for f in _WRITES}
