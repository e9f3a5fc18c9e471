"""A CNN, from the generator's defaults to an inference model."""

import nets
import onnxruntime
from onnxruntime.training import artifacts
from onnxruntime.training.api import CheckpointState, Module, Optimizer

artifacts.generate_artifacts(
    nets.plain_convolutional(),
    requires_grad=["filters", "w"],
    frozen_params=["b"],
    loss=artifacts.LossType.CrossEntropyLoss,
    optimizer=artifacts.OptimType.AdamW,
    additional_output_names=["y"],
)
state = CheckpointState.load_checkpoint("checkpoint")
module = Module("training_model.onnx", state, "eval_model.onnx")
optimizer = Optimizer("optimizer_model.onnx", module)

losses, scores = [], []
for x, labels, _ in nets.batches(12, 2, 6, 6):
    loss, logits = module.train()(x, labels)
    optimizer.step()
    module.lazy_reset_grad()
    losses.append(loss)
    scores.append(module.eval()(x, labels)[0])
module.export_model_for_inferencing("inference.onnx", ["y"])
nets.report(
    losses=losses,
    scores=scores,
    logits=logits,
    filters=state.parameters["filters"].data,
    inferred=onnxruntime.InferenceSession("inference.onnx").run(["y"], {"x": x}),
)
