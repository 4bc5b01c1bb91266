"""Which form of attention over a cache costs HTP less."""

from __future__ import annotations

from etnpu.backends.transforms.attention.rewrite import AttendToCaches, Sizes

_MOST_KEYS_AT_ONCE = 4096  # Up to here, the further ops cost one token more than the fusion saves.


class AttendToHtpCaches(AttendToCaches):
    def groups_at_once(self, sizes: Sizes) -> int:
        """HTP fuses a mask with its softmax only for one matrix of scores, which halves the cost of a few tokens.

        Heads that share no keys are left to `SplitHtpHeads`, which also saves their transposes.
        """
        is_small = sizes.tokens == 1 and sizes.groups * sizes.length <= _MOST_KEYS_AT_ONCE
        return sizes.groups if is_small or sizes.repeats == 1 else 1
