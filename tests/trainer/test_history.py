import json

from onnx_poolgrad.trainer.history import HISTORY_KEY, History


def test_the_unfinished_epochs_loss_keeps_its_stored_key():
    stored = {"epoch": 2, "batch": 3, "samples": 12, "total": 6.0}
    history, written = History.read({HISTORY_KEY: json.dumps({"tally": stored})}), {}
    assert history.epoch_loss.loss == 0.5
    history.write(written)
    assert json.loads(written[HISTORY_KEY])["tally"] == stored
