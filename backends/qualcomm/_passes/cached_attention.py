"""Which form of attention over a cache costs HTP less."""

from __future__ import annotations

import os

from etnpu.backends.transforms.attention.rewrite import AttendToCaches, Sizes


class AttendToHtpCaches(AttendToCaches):
    def goes_by_head(self, sizes: Sizes) -> bool:
        return bool(os.environ.get("BYHEAD"))
