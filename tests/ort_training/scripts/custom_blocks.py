"""A loss of its own, a new head, and AdamW with clipping and decay."""

import nets
import numpy as np
import onnx
from onnxruntime.training import api, onnxblock


class Softened(onnxblock.Block):
    def build(self, name):
        self.base.graph.node.append(onnx.helper.make_node("Tanh", [name], ["softened"]))
        return "softened"


class Objective(onnxblock.TrainingBlock):
    def build(self, y):
        blocks, loss = onnxblock.blocks, onnxblock.loss
        head = blocks.Linear(3, 3)(Softened()(y))
        for weight in self.base.graph.initializer:
            self.requires_grad(weight.name, weight.name != "b1")
        blocks.InputLike(y)("wanted")
        terms = [
            loss.BCEWithLogitsLoss(pos_weight=np.float32([1, 2, 3]))(y),
            loss.L1Loss()(blocks.Mul()(blocks.Constant(0.5)(), y), "target"),
            blocks.ReduceMean(keepdims=False)(blocks.Pow(2.0)(blocks.Sub()(head, "wanted"))),
        ]
        return blocks.Add()(blocks.Add()(*terms[:2]), terms[2])


np.random.seed(0)
objective = Objective()
with onnxblock.base(nets.perceptron()):
    objective("y")
adamw = onnxblock.optim.AdamW(betas=(0.8, 0.9), weight_decay=0.1, clip_grad=onnxblock.optim.ClipGradNorm(0.5))
with onnxblock.empty_base(17):
    adamw(objective.parameters())
onnx.save(objective.to_model_proto()[0], "train.onnx")
onnx.save(adamw.to_model_proto(), "adamw.onnx")
onnxblock.save_checkpoint(objective.parameters(), "weights")

state = api.CheckpointState.load_checkpoint("weights")
module = api.Module("train.onnx", state)
optimizer = api.Optimizer("adamw.onnx", module)
optimizer.set_learning_rate(0.05)
assert module.input_names() == ["x", "wanted", "target"]
losses = []
for x, _, target in nets.batches(12, 5):
    losses.append(module(x, 1 - target, target))
    optimizer.step()
    module.lazy_reset_grad()
nets.report(losses=losses, clipped=state.parameters["w2"].grad, frozen=state.parameters["b1"].data)
