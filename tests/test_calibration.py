import argparse
import collections
import itertools
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from etnpu import InputError
from etnpu._samples.samples import samples_for

X = torch.arange(12.0).reshape(4, 3)
IDS = torch.tensor([[1, 2], [3, 4]])


class Two(nn.Module):
    def forward(self, x, repeat, *, ids):
        return x * repeat, ids + 1


@pytest.fixture(scope="module")
def one():
    return torch.export.export(nn.ReLU(), (torch.ones(2, 3),))


@pytest.fixture(scope="module")
def two():
    return torch.export.export(Two(), (torch.ones(2, 3), 7), {"ids": torch.ones(2, dtype=torch.int32)})


@pytest.fixture
def load(tmp_path):
    def write_and_load(write, program):
        with open(tmp_path / "data", "wb") as file:  # The kind is read from the content, not from the name.
            write(file)
        return list(samples_for(program, tmp_path / "data"))

    return write_and_load


def saved(data, **options):
    return lambda file: torch.save(data, file, **options)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.save(file, X.numpy()),
        lambda file: np.save(file, np.asfortranarray(X.reshape(2, 2, 3).numpy().astype(">f8"))),
        lambda file: np.savez_compressed(file, images=X.half().numpy()),
        saved(X.clone().requires_grad_()),
        saved(list(X.split(2))),
        saved([(batch,) for batch in X.split(2)]),
        saved([{"input": batch, "label": IDS} for batch in X.split(2)]),
        saved([[batch, torch.tensor([0, 1])] for batch in X.split(2)]),
        saved((X, torch.arange(4))),
        lambda file: file.write(safetensors.torch.save({"images": X})),
        saved(X, _use_new_zipfile_serialization=False),
    ],
)
def test_each_way_to_save_one_input_gives_the_same_samples(load, one, write):
    torch.testing.assert_close(load(write, one), [((batch,), {}) for batch in X.split(2)])


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.savez(file, IDS=IDS, X=X),
        lambda file: np.savez(file, X, IDS),
        saved((X, IDS)),
        saved([({"ids": ids, "x": x}, ids * 0) for x, ids in zip(X.split(2), IDS)]),
        saved([(x, ids, ids * 0) for x, ids in zip(X.split(2), IDS)]),
        lambda file: file.write(safetensors.torch.save({"ids": IDS, "x": X})),
        saved(list(zip(X.split(2), IDS))),
        saved([((x, 7), {"ids": ids}) for x, ids in zip(X.split(2), IDS)]),
        saved([{"ids": ids, "x": x} for x, ids in zip(X.split(2), IDS)]),
    ],
)
def test_each_way_to_save_several_inputs_gives_the_same_samples(load, two, write):
    torch.testing.assert_close(load(write, two), [((x, 7), {"ids": ids.int()}) for x, ids in zip(X.split(2), IDS)])


def test_a_dynamic_batch_is_split_only_beyond_its_bound(load):
    program = torch.export.export(nn.ReLU(), (torch.ones(3, 3),), dynamic_shapes=({0: torch.export.Dim("n", max=4)},))
    assert [len(x) for (x,), _ in load(saved(torch.ones(4, 3)), program)] == [4]
    assert [len(x) for (x,), _ in load(saved(torch.ones(7, 3)), program)] == [3, 3, 1]


@pytest.mark.filterwarnings("ignore:Validating sparse")
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X.t(), IDS), r"it has float32\[3, 4\], and the model takes x: float32\[2, 3\]"),
        ((1 / X, IDS), "include infinity"),
        ((X.double() * 1e300, IDS), "too large for torch.float32"),
        ((X[:2], IDS), "1 of 'x', 2 of 'ids'"),
        ((X.byte(), IDS), "Preprocess the data"),
        ((X / X, IDS), "include NaN"),
        ((X, IDS * 2**31), "out of range"),
        ((X.to_sparse(), IDS), "not a plain tensor"),
        ((X,), "a sample has 1 tensor, and the model takes 2"),
        ({"x": X, "tokens": IDS}, r"the names \(x, tokens\)"),
        ([({"x": X[:2], "tokens": IDS[0]}, IDS[0])], r"the names \(x, tokens\)"),
        ((X, IDS, X, IDS), "a sample has 4 tensors"),
        ([], "no samples"),
        (argparse.Namespace(), r"Python objects \(argparse.Namespace\)"),
    ],
)
def test_data_that_does_not_fit_is_refused(load, two, data, message):
    with pytest.raises(InputError, match=message):
        load(saved(data), two)


@pytest.mark.parametrize("save", [np.save, np.savez, lambda file, data: torch.save(data, file)])
def test_a_truncated_file_is_refused(load, one, save):
    def write(file):
        save(file, X)
        file.truncate(file.tell() - 30)

    with pytest.raises(InputError, match="truncated"):
        load(write, one)


@pytest.mark.parametrize(
    "save",
    [
        np.save,
        np.savez,
        lambda file, data: torch.save(data, file),
        lambda file, data: torch.save(data, file, _use_new_zipfile_serialization=False),
    ],
)
def test_no_code_in_the_file_runs(load, one, save, tmp_path, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(InputError, match="could run code"):
        load(lambda file: save(file, [MakesAFolder()]), one)
    assert not (tmp_path / "ran").exists()


class Dicts(nn.Module):
    def forward(self, a, b):
        return a["x"] - a["y"] + b["x"]


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x, y, z: ({"y": y, "x": x}, {"x": z}),
        lambda x, y, z: {"b": {"x": z}, "a": collections.UserDict(y=y, x=x)},
        lambda x, y, z: {"b_x": z, "a_y": y, "a_x": x},
    ],
)
def test_dict_inputs_are_matched_by_key(arrange):
    x, y, z = (row.clone() for row in X[:3])
    program = torch.export.export(Dicts(), wanted := ({"x": x, "y": y}, {"x": z}))
    torch.testing.assert_close(list(samples_for(program, [arrange(x, y, z)])), [(wanted, {})])


def test_a_short_batch_is_filled_with_its_own_rows(one):
    assert [x.tolist() for (x,), _ in samples_for(one, X[:3])] == [X[:2].tolist(), X[[2, 2]].tolist()]


def test_a_generator_may_refill_one_tensor(one):
    buffer = torch.empty(2, 3)
    assert [x.mean() for (x,), _ in samples_for(one, (buffer.fill_(n) for n in (1, 2)))] == [1, 2]


def test_minus_infinity_is_taken_where_the_example_has_it():
    mask = torch.full((2, 2), -torch.inf).triu(1)
    program = torch.export.export(nn.ReLU(), (mask,))
    assert len(samples_for(program, [mask])) == 1
    with pytest.raises(InputError, match=r"include infinity.*sample 2"):
        samples_for(program, [mask, -mask])


def test_a_folder_is_read_in_the_order_of_its_numbers(one, tmp_path):
    with pytest.raises(InputError, match=r"holds no \.npy"):
        samples_for(one, tmp_path)
    np.save(tmp_path / "9.npy", X[:2])
    torch.save(X[2:], tmp_path / "10.PT")
    for litter in ("._9.npy", "notes.txt"):
        (tmp_path / litter).write_text("not a sample")
    torch.testing.assert_close(list(samples_for(one, tmp_path)), [((batch,), {}) for batch in X.split(2)])


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_a_large_file_is_never_in_memory_whole(save, tmp_path):
    program = torch.export.export(nn.ReLU(), (torch.ones(1, 2**16),))
    with open(tmp_path / "data", "wb") as file:
        save(file, np.arange(128, dtype=np.float32).repeat(2**16).reshape(128, -1))
    tracemalloc.start()
    firsts = [float(x[0, 0]) for (x,), _ in samples_for(program, tmp_path / "data")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert firsts == list(range(128)) and peak < 2**23


def test_a_lack_of_memory_is_not_called_damage(load, one, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("unable to mmap 8000000000 bytes from file <data>: Cannot allocate memory (12)")

    monkeypatch.setattr(torch, "load", refuse)
    with pytest.raises(MemoryError, match="not enough memory"):
        load(saved(X), one)


def test_targets_are_never_taken_for_samples(tmp_path):
    program, x = torch.export.export(torch.nn.ReLU(), (torch.rand(1, 4),)), torch.rand(6, 4)
    torch.save((x, torch.rand(6, 3)), path := tmp_path / "pairs.pt")
    assert len(samples_for(program, path)) == 6
    for pair in ((x, x * 9), [x, x * 9]):
        torch.save(pair, path)
        with pytest.raises(InputError, match="may be targets"):
            samples_for(program, path)
    np.save(tmp_path / "train_labels.npy", x)
    with pytest.raises(InputError, match="may hold labels"):
        samples_for(program, tmp_path)


def test_subfolders_and_appended_arrays_are_read(tmp_path):
    program, x = torch.export.export(torch.nn.ReLU(), (torch.rand(1, 4),)), torch.rand(6, 4)
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    np.save(tmp_path / "b" / "last.npy", x[5:])
    with open(tmp_path / "a.npy", "wb") as file:
        for part in x[:5].split([1, 2, 2]):
            np.save(file, part)
    assert torch.equal(torch.cat([args[0] for args, _ in samples_for(program, tmp_path)]), x)


def test_an_endless_iterable_is_refused(monkeypatch):
    monkeypatch.setattr("etnpu._samples.samples.MOST_ITEMS", 50)
    with pytest.raises(InputError, match=r"has not ended after 50 items.*islice"):
        samples_for(torch.export.export(torch.nn.ReLU(), (x := torch.rand(1, 4),)), itertools.repeat(x))


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.savez(file, X[:2], X[2:], X[:2]),
        saved((X[:2], X[2:], X[:2])),
        lambda file: file.write(safetensors.torch.save({f"b_{8 + n}": X.split(2)[n % 2].clone() for n in (2, 0, 1)})),
    ],
)
def test_several_batches_keep_their_order(load, one, write):
    torch.testing.assert_close(load(write, one), [((batch,), {}) for batch in (X[:2], X[2:], X[:2])])
