"""Draws small models that take ids, positions and masks, keep state, and return values of mixed scales."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, TOKENS, WIDTH = 50_000, 8, 16
SOURCES = ("floats", "floats", "ids", "hashed ids")
BODIES = ("layers", "convolution", "attention", "rotary attention", "time step")
STATES = ("", "", "", "running mean", "moving average", "counter")
HEADS = ("plain", "joined", "loud channel", "weighed", "masked", "probabilities", "class", "bytes")
SCHEMES = (None, None, "16a8w", "16a8w", "8a8w", "auto")

Call = tuple[Tensor, ...]


class Model(nn.Module):
    def __init__(self, source: str, body: str, state: str, head: str, loudness: float) -> None:
        super().__init__()
        self.source, self.body, self.state, self.head, self.loudness = source, body, state, head, loudness
        self.table, self.conv = nn.Embedding(997, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.qkv, self.mix, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8)
        self.rates = nn.Buffer(4.0 ** -torch.arange(WIDTH // 2))  # Powers of two, so that eager's own angles are exact.
        self.total, self.count = nn.Buffer(torch.zeros(TOKENS, WIDTH)), nn.Buffer(torch.zeros(1))
        if head == "loud channel":
            self.out.weight.data[:2] *= loudness

    def forward(self, x: Tensor, ids: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        return self.finish(self.scores(x, ids, positions, mask), mask)

    def scores(self, x: Tensor, ids: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        if self.source != "floats":
            x = x + self.table((ids * VOCABULARY + ids.roll(1) if self.source == "hashed ids" else ids) % 997)
        x = x + self._body(x, positions, mask)
        if self.state == "running mean":
            x = x + self.total.add_(x.relu()) / self.count.add_(1)
        elif self.state == "moving average":
            x = x + self.total.mul_(0.998).add_(0.002 * x.abs())
        elif self.state == "counter":
            x = x + self.count.add_(1).log()
        return self.out(F.layer_norm(x, [WIDTH]))

    def _body(self, x: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        angles = positions[:, None].float() * self.rates
        if self.body == "layers":
            return self.mix(F.gelu(self.qkv(x))[:, :WIDTH])
        if self.body == "convolution":
            return self.conv((x * mask[:, None]).t()[None])[0].t().relu()
        if self.body == "time step":
            return self.mix(torch.cat([angles.sin(), angles.cos()], -1))
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.body == "rotary attention":
            cos, sin = (torch.cat([wave(angles)] * 2, -1) for wave in (torch.cos, torch.sin))
            q, k = (y * cos + torch.cat([-y[:, WIDTH // 2 :], y[:, : WIDTH // 2]], -1) * sin for y in (q, k))
        return self.mix((q @ k.t() / 2 + (1 - mask.float()) * torch.finfo(torch.float32).min).softmax(-1) @ v) * 3

    def finish(self, y: Tensor, mask: Tensor) -> Tensor:
        heads: dict[str, Callable[[], Tensor]] = {
            "joined": lambda: torch.cat([y[:, :2].sigmoid() * self.loudness, y[:, 2:].sigmoid()], -1),
            "weighed": lambda: y * torch.tensor([self.loudness] * 2 + [1.0] * 6),
            "masked": lambda: y.masked_fill(mask[None] == 0, -1000 * self.loudness),
            "probabilities": lambda: y.softmax(-1),
            "class": lambda: y.argmax(-1) + 1,
            "bytes": lambda: (y.sigmoid() * 255).to(torch.uint8),
        }
        return heads.get(self.head, lambda: y)()

    def error(self, got: Tensor, scores: Tensor, masks: Tensor) -> float:
        """Of calls that are stacked. It knows how each head is made, and shares nothing with etnpu's judge."""
        wanted = torch.stack([self.finish(*each) for each in zip(scores, masks)])
        if self.head == "class":
            return float((scores.amax(-1) - scores.gather(-1, got[..., None] - 1)[..., 0]).max() / scores.abs().max())
        if self.head == "masked":
            kept = masks[:, None].expand_as(got) == 1
            parts = [(got[kept], wanted[kept])] + [(got[~kept].clamp(min=-900), wanted[~kept].clamp(min=-900))] * bool(
                (~kept).any()
            )
        elif self.head in ("joined", "weighed", "loud channel"):
            parts = [(got[..., part], wanted[..., part]) for part in (slice(2), slice(2, None))]
        else:
            parts = [(got.float(), wanted.float())]
        return max(float((a - b).abs().max() / b.abs().max()) for a, b in parts)


@dataclass(frozen=True)
class TrustCase:
    model: Model
    scheme: str | None
    shown: list[Call]  # Small ids, early positions, no padding, and few calls.
    unseen: list[Call]

    def __str__(self) -> str:
        model = self.model
        return ", ".join(filter(None, [model.source, model.body, model.state, model.head, self.scheme or "fp16"]))


def draw(seed: str) -> TrustCase:
    choose = random.Random(seed)
    torch.manual_seed(choose.getrandbits(31))
    model = Model(*map(choose.choice, (SOURCES, BODIES, STATES, HEADS)), 10 ** choose.uniform(1.5, 3.5))

    def call(most_id: int, start: int, length: int) -> Call:
        mask = (torch.arange(TOKENS) < length).long()
        return torch.randn(TOKENS, WIDTH), torch.randint(most_id, (TOKENS,)), torch.arange(TOKENS) + start, mask

    count = choose.choice([300, 2500]) if model.state else 8
    unseen = [call(VOCABULARY, int(10 ** choose.uniform(0, 6)) - 1, choose.randint(2, TOKENS)) for _ in range(count)]
    shown = [call(1000, 0, TOKENS) for _ in range(16)]
    scheme = choose.choice(SCHEMES)
    needs_a_metric = scheme == "auto" and model.head in ("class", "bytes")
    return TrustCase(model.eval().requires_grad_(False), "16a8w" if needs_a_metric else scheme, shown, unseen)
