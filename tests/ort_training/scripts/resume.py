"""Trains in runs of four steps, each of which goes on from the last one's checkpoint."""

from pathlib import Path

import nets
import onnx
from onnxruntime.training import api, artifacts, onnxblock

if not Path("training_model.onnx").exists():
    artifacts.generate_artifacts(
        nets.convolutional(),
        ["filters", "scale", "shift", "w"],
        ["mean", "variance", "b"],
        artifacts.LossType.CrossEntropyLoss,
        artifacts.OptimType.AdamW,
    )
losses = []
for _ in range(2):
    state = api.CheckpointState.load_checkpoint("latest" if Path("latest").exists() else "checkpoint")
    module = api.Module("training_model.onnx", state)
    optimizer = api.Optimizer("optimizer_model.onnx", module)
    scheduler = api.LinearLRScheduler(optimizer, *nets.counts(api, warmup=3, total=14), 0.02)
    done = state.properties["steps"] if "steps" in state.properties else 0  # noqa: SIM401
    for x, labels, _ in list(nets.batches(done + 4, 2, 6, 6))[done:]:
        losses.append(module(x, labels))
        optimizer.step()
        scheduler.step()
        module.lazy_reset_grad()
    assert done == 0 or state.properties["note"] == "naïve"
    state.properties["steps"], state.properties["loss"] = done + 4, float(losses[-1])
    state.properties["note"] = "naïve"
    api.CheckpointState.save_checkpoint(state, "latest", include_optimizer_state=True)

net = nets.convolutional()
onnxblock.load_checkpoint_to_model("latest", net)
nets.report(
    losses=losses,
    variance=state.parameters["variance"].data,
    properties=[state.properties["steps"], state.properties["loss"]],
    filters=onnx.numpy_helper.to_array(net.graph.initializer[0]),
)
