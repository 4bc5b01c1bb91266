from conformance import catalogue
from etnpu.backends.qualcomm._passes.ops import RULES


def test_the_manual_has_a_current_row_for_every_rule():
    page = catalogue.page()
    assert [name for name in RULES.rules if f"| `{name}` |" not in page] == []
    assert catalogue.PAGE.read_text(encoding="utf-8") == page, "run `make docs`"
