"""Iterables, folders of .npy files and held-out fractions."""

import collections
import copy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import onnx_poolgrad as pg
from tests.support.training import assert_same_bits, classifier, forward_of, labelled, rows, torch_loss

DATA = labelled(22)
BATCHES = [rows(DATA, slice(start, start + 8)) for start in (0, 8, 16)]
TENSORS = TensorDataset(torch.tensor(DATA["input"]), torch.tensor(DATA["labels"]))
NET = classifier()


@pytest.fixture(scope="module")
def step():
    return pg.export_training_graph(forward_of(NET), optimizer="sgd", learning_rate=0.1, momentum=0.9)


@pytest.fixture(scope="module")
def trainer(step):
    """For tests that do not mind its state."""
    return pg.Trainer(step, threads=1)


def trained(step, data, *settings, **named):
    trainer = pg.Trainer(step, threads=1)
    trainer.fit(data, *settings, **named)
    return trainer


def save_folder(folder, arrays):
    for name, array in arrays.items():
        np.save(folder / name, array)
    return folder


class Unsized(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(TENSORS)


def test_a_data_loader_trains_and_scores_as_in_pytorch(step):
    net, loader, expected = copy.deepcopy(NET), DataLoader(TENSORS, 8), []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        expected.append(0)
        for images, labels in loader:
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(net(images), labels)).backward()
            optimizer.step()
            expected[-1] += loss.item() * len(labels) / len(TENSORS)

    trainer = pg.Trainer(step, threads=1)
    assert trainer.fit(loader, epochs=2) == pytest.approx(expected, rel=1e-5)
    for name, weight in net.named_parameters():
        np.testing.assert_allclose(trainer.state()[name], weight.detach(), atol=1e-5)
    assert trainer.evaluate(loader).loss == pytest.approx(torch_loss(net, DATA).item(), rel=1e-5)


def test_every_kind_of_batch_gives_the_same_step(step):
    stepped = pg.Trainer(step, threads=1)
    for batch in BATCHES:
        stepped.step(batch)
    swapped = collections.namedtuple("Swapped", "labels input")
    kinds = [
        (batch for batch in BATCHES),
        DataLoader([{"labels": y, "input": x} for x, y in TENSORS], 8),
        DataLoader(Unsized(), 8),
        [swapped(**batch) for batch in BATCHES],
        [(torch.tensor(b["input"], requires_grad=True).double(), b["labels"].tolist()) for b in BATCHES],
    ]
    for data in kinds:
        assert_same_bits(trained(step, data).state(), stepped.state())
    with pytest.warns(pg.PoolGradWarning, match="no data called 'path'"):
        with_paths = trained(step, [batch | {"path": ["a.png"]} for batch in BATCHES])
    assert_same_bits(with_paths.state(), stepped.state())


@pytest.mark.parametrize(("dataset", "batches"), [(TENSORS, 3), (Unsized(), None)])
def test_a_loader_resumes_within_an_epoch(step, dataset, batches):
    loader, seen = DataLoader(dataset, 8), []
    stopped = trained(step, loader, 3, on_step=lambda at: (at.epoch, at.batch) == (2, 2))
    resumed = trained(stopped.step_graph(), loader, 2, on_step=seen.append)
    assert [(at.epoch, at.batch) for at in seen] == [(2, 3), (3, 1), (3, 2), (3, 3)]
    assert seen[0].batches == batches
    assert resumed.step_graph() == trained(step, loader, 3).step_graph()


def test_a_schedule_spans_a_loader_and_is_asked_once_for_each_update(step):
    rates = [0.1 * (1 - update / 6) for update in range(6)]
    named, listed = (pg.Trainer(step, schedule=s, threads=1) for s in ("linear", rates.__getitem__))
    with pytest.raises(pg.PoolGradError, match="must know when training ends"):
        named.fit(DataLoader(Unsized(), 8))
    named.fit(DataLoader(TENSORS, 8), 2)
    listed.fit(DataLoader(Unsized(), 8), 2)
    np.testing.assert_allclose(named.state()["0.weight"], listed.state()["0.weight"], atol=1e-6)


def test_a_generator_is_refused_for_several_epochs_before_it_is_touched(trainer):
    generator = (batch for batch in BATCHES)
    with pytest.raises(pg.PoolGradError, match="generator gives its batches only once"):
        trainer.fit(generator, epochs=2)
    assert next(generator) is BATCHES[0]

    class Wrapped:
        def __iter__(self):
            return generator

    with pytest.raises(pg.PoolGradError, match="must start again for each epoch"):
        trainer.fit(Wrapped(), epochs=2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no samples"),
        (7, "a int, not a mapping"),
        (DATA["input"], "a ndarray, not a mapping"),
        ((DATA["input"], DATA["labels"]), "batch 1: it is a ndarray, not a mapping .* 'input', 'labels'"),
        ([(*BATCHES[0].values(), 0)], "a tuple of 3"),
        ([{"image": DATA["input"], "labels": DATA["labels"]}], "lacks 'input' and has 'image'"),
        ([BATCHES[0], BATCHES[0] | {"labels": [9] * 8}], "batch 2: 'labels' holds 9"),
    ],
)
def test_bad_batches_are_named(trainer, data, message):
    for call in (trainer.fit, trainer.evaluate):
        with pytest.raises(pg.PoolGradError, match=message):
            call(data)


def test_a_folder_of_arrays_and_an_archive_give_the_bits_of_the_arrays(step, tmp_path):
    np.savez(tmp_path / "data.npz", **DATA)
    save_folder(tmp_path, {"input": np.asfortranarray(DATA["input"], ">f8"), "labels": DATA["labels"] * 1.0})
    (tmp_path / "labels.npy").rename(tmp_path / "labels.NPY")
    (tmp_path / "._input.npy").write_text("Finder's")
    (tmp_path / "previews").mkdir()
    expected = trained(step, DATA, 2, 8)
    for path in (str(tmp_path), tmp_path / "data.npz"):
        trainer = trained(step, path, 2, 8)
        assert_same_bits(trainer.state(), expected.state())
        assert trainer.evaluate(path) == expected.evaluate(DATA)


def test_bad_arrays_in_a_folder_are_refused_before_the_first_step(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr("onnx_poolgrad.data.samples._BYTES_CHECKED_AT_ONCE", 2000)
    faults = {
        "holds 4": np.append(DATA["labels"][1:], 4),
        "holds 0.5": np.append(DATA["labels"][1:], 0.5),
        "numbers of samples differ": DATA["labels"][1:],
        "labels.npy: it is truncated, or no array of numbers": DATA["labels"].astype(object),
    }
    for message, labels in faults.items():
        with pytest.raises(pg.PoolGradError, match=message):
            trainer.fit(save_folder(tmp_path, DATA | {"labels": labels}), batch_size=2, on_step=pytest.fail)
    path = save_folder(tmp_path, DATA) / "input.npy"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(pg.PoolGradError, match=r"input\.npy: it is truncated"):
        trainer.fit(tmp_path)


def test_a_folder_of_arrays_is_neither_copied_nor_kept_mapped(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr("onnx_poolgrad.trainer.journal._IN_MEMORY", 1)  # Its fixed megabyte is not the data.
    data = labelled(10_000)
    save_folder(tmp_path, data)
    trainer.fit(DATA)

    def is_unmapped(progress):
        maps = Path("/proc/self/maps")
        assert not maps.exists() or str(tmp_path) not in maps.read_text()
        return True

    trainer.fit(tmp_path, batch_size=100, on_step=is_unmapped)
    tracemalloc.start()
    try:
        trainer.fit(tmp_path, batch_size=100)
        assert tracemalloc.get_traced_memory()[1] < data["input"].nbytes / 4
    finally:
        tracemalloc.stop()


def test_a_held_out_fraction_and_the_rest_make_the_whole(step):
    trainer, (rest, held) = pg.Trainer(step, seed=5, threads=1), pg.hold_out(DATA, 0.25)
    scores = [trainer.evaluate(data).loss for data in (rest, held, DATA)]
    assert scores[0] != scores[1]
    seen = []
    assert pg.Trainer(step, threads=1).evaluate(pg.hold_out(DATA, 0.25)[1]).loss == scores[1]
    assert trainer.fit(rest, batch_size=22, on_step=seen.append) == pytest.approx(scores[:1], rel=1e-5)
    count = seen[0].samples
    assert count * scores[0] + (22 - count) * scores[1] == pytest.approx(22 * scores[2], rel=1e-6)


@pytest.mark.parametrize(
    ("data", "fraction", "message"),
    [
        (DATA, 1, "between 0 and 1"),
        (DATA, float("nan"), "between 0 and 1"),
        (DATA, 0.01, "leaves none to score"),
        (DATA, 0.99, "leaves none to train on"),
        (BATCHES, 0.5, "a list cannot be split"),
    ],
)
def test_a_split_that_cannot_be_is_refused(trainer, data, fraction, message):
    with pytest.raises(pg.PoolGradError, match=message):
        trainer.fit(pg.hold_out(data, fraction)[0])
