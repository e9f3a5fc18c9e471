"""Two clients that start from a nominal checkpoint, and average their contiguous parameters."""

import nets
import numpy as np
from onnxruntime import OrtValue
from onnxruntime.training import api, artifacts

artifacts.generate_artifacts(
    nets.perceptron(),
    requires_grad=["w2", "b2", "w1"],
    frozen_params=["b1"],
    loss=artifacts.LossType.CrossEntropyLoss,
    optimizer=artifacts.OptimType.SGD,
    nominal_checkpoint=True,
)
server = api.Module("training_model.onnx", api.CheckpointState.load_checkpoint("checkpoint"))
clients = []
for _ in range(2):
    module = api.Module("training_model.onnx", api.CheckpointState.load_checkpoint("nominal_checkpoint"))
    module.copy_buffer_to_parameters(server.get_contiguous_parameters(), trainable_only=False)
    clients.append((module, api.Optimizer("optimizer_model.onnx", module)))

losses, data = [], nets.batches(10, 5)
for _ in range(5):
    for module, optimizer in clients:
        optimizer.set_learning_rate(0.3)
        losses.append(module(*map(OrtValue.ortvalue_from_numpy, next(data)[:2])).numpy().copy())
        optimizer.step()
        module.lazy_reset_grad()
    mean = np.mean([module.get_contiguous_parameters(True).numpy().copy() for module, _ in clients], axis=0)
    for module, _ in clients:
        module.copy_buffer_to_parameters(OrtValue.ortvalue_from_numpy(mean)._ortvalue)
sizes = [server.get_parameters_size(), server.get_parameters_size(trainable_only=False)]
nets.report(losses=losses, sizes=sizes, parameters=module.get_contiguous_parameters().numpy().copy())
