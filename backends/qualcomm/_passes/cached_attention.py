"""Which form of attention over a cache costs HTP less."""

from __future__ import annotations

from etnpu.backends.transforms.attention.rewrite import AttendToCaches, Sizes


class AttendToHtpCaches(AttendToCaches):
    def groups_at_once(self, sizes: Sizes) -> int:
        """HTP fuses a mask with its softmax only for one matrix of scores, which halves the cost of a few tokens.

        Heads that share no keys are left to `SplitHtpHeads`, which also saves their transposes.
        """
        return 1 if sizes.repeats > 1 else sizes.groups
