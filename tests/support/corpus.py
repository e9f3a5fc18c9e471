"""The real training graphs in models/, and the measure by which their results are judged."""

from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
CORPUS = ROOT / "models" / "ort-training"
TOLERANCE = 1e-4

FORWARD_CASES = sorted(path.parent.name for path in CORPUS.glob("*/forward.onnx"))
TRAINING_CASES = sorted(path.parent.name for path in CORPUS.glob("*/training_model.onnx"))
# Its training graph uses batch statistics where the forward model froze them.
SOUND_CASES = [name for name in TRAINING_CASES if name != "resnet_frozen_bn"]


class Case:
    def __init__(self, name, corpus=CORPUS):
        self.folder = corpus / name
        self.forward = self.folder / "forward.onnx"
        self.training = self.folder / "training_model.onnx"
        with np.load(self.folder / "case.npz") as stored:
            self.loss = float(stored["loss"])
            self.inputs, self.gradients, self.updated = (
                {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
                for prefix in ("in/", "grad/", "updated/")
            )

    def feeds(self, model):
        """The stored inputs that this ModelProto takes."""
        return {
            value.name: self.inputs[value.name] for value in model.graph.input if value.name in self.inputs
        }

    def assert_matches(self, outputs):
        """`outputs` maps a step graph's output names, the loss first, to their values."""
        loss = float(next(iter(outputs.values())))
        assert abs(loss - self.loss) <= TOLERANCE * abs(self.loss), (loss, self.loss)
        errors = gradient_errors({name: outputs[f"{name}_grad"] for name in self.gradients}, self.gradients)
        assert all(error <= TOLERANCE for error in errors.values()), errors


def gradient_errors(got, truth):
    """Each gradient's largest difference over its largest true value, floored at 1% of the net's largest."""
    floor = 0.01 * max(np.abs(gradient).max() for gradient in truth.values())
    errors = {}
    for name, gradient in truth.items():
        assert got[name].shape == gradient.shape, (name, got[name].shape, gradient.shape)
        errors[name] = float(np.abs(got[name] - gradient).max() / max(np.abs(gradient).max(), floor))
    return errors
