"""The rule by which a run splits its data goes wherever its counters go."""

from pathlib import Path

import numpy as np

import onnx_poolgrad as pg
from tests.support.probes import one_hot_rows, probe, trained_on

DATA = one_hot_rows(range(40))


def test_steps_without_a_split_do_not_make_a_run_pass_for_an_older_one(tmp_path):
    step, held = probe(), pg.hold_out(DATA, 0.25)[1]
    trainer, loaded = pg.Trainer(step, threads=1), pg.Trainer(step, threads=1)
    trainer.step(DATA)
    trainer.save_state(tmp_path / "state")
    loaded.load_state(tmp_path / "state")
    assert trained_on(trainer.step_graph(), held) == trained_on(loaded, held) == trained_on(step, held)


def test_an_older_state_file_keeps_its_split(tmp_path):
    older, again = pg.Trainer(probe(), threads=1), pg.Trainer(probe(), threads=1)
    older.load_state(Path(__file__).with_name("samples") / "split-by-order/rows.safetensors")
    untrained = set(np.flatnonzero(~older.state()["w"][:40].any(1)))
    older.fit(pg.hold_out(DATA, 0.25)[0])
    older.save_state(tmp_path / "state")
    again.load_state(tmp_path / "state")
    assert trained_on(again, pg.hold_out(one_hot_rows(range(48)), 0.25)[1]) == untrained
