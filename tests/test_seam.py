import sys
import types

import pytest

from etnpu._compat.seam import EntryPointSeam, EntrySeam, Seam, SeamError, applied, apply_all, becomes


@pytest.fixture
def library(monkeypatch):
    class Base:
        def inherited(self):
            return 1

    class Owner(Base):
        @staticmethod
        def static():
            return 1

        @classmethod
        def of_class(cls):
            return 1

    def logged(func):
        return lambda: func()

    module = types.ModuleType("library")
    vars(module).update(Owner=Owner, value=1, table={"old": 1}, entry=logged(lambda: 1))
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def plus_one(stock):
    return lambda *args: stock(*args) + 1


@pytest.mark.parametrize("method", ["inherited", "static", "of_class"])
def test_a_method_keeps_its_kind_and_is_restored(library, method):
    before = dict(vars(library.Owner))
    with applied([Seam(f"library:Owner.{method}", plus_one)] * 2):
        assert getattr(library.Owner(), method)() == 3
    assert vars(library.Owner) == before


def test_registry_entries_are_restored_or_removed(library):
    with applied([EntrySeam("library:table", becomes(2), key) for key in ("old", "new")]):
        assert library.table == {"old": 2, "new": 2}
    assert library.table == {"old": 1}


def test_an_entry_point_changes_for_those_who_imported_it_before(library):
    imported = library.entry
    with applied([EntryPointSeam("library:entry", plus_one)]):
        assert imported() == 2
    assert imported() == 1


@pytest.mark.parametrize(
    "broken",
    [
        Seam("library:Owner.gone", plus_one),
        Seam("no_such_library:value", plus_one),
        EntrySeam("library:value", plus_one, "key"),
        EntryPointSeam("library:Owner.static", plus_one),
    ],
)
def test_a_missing_target_changes_nothing(library, broken):
    with pytest.raises(SeamError, match=broken.target):
        apply_all([Seam("library:value", becomes(2)), broken])
    assert library.value == 1


def test_a_failure_half_way_changes_nothing(library):
    with pytest.raises(ZeroDivisionError):
        apply_all([Seam("library:value", becomes(0)), Seam("library:value", lambda old: 1 / old)])
    assert library.value == 1
