"""SGD on the summed gradients of three batches, with a schedule."""

import nets
from onnxruntime.training import api, artifacts

artifacts.generate_artifacts(
    nets.perceptron(),
    ["w1", "b1", "w2", "b2"],
    loss=artifacts.LossType.MSELoss,
    optimizer=artifacts.OptimType.SGD,
    prefix="mlp_",
)
state = api.CheckpointState.load_checkpoint("mlp_checkpoint")
module = api.Module("mlp_training_model.onnx", state)
optimizer = api.Optimizer("mlp_optimizer_model.onnx", module)
scheduler = api.LinearLRScheduler(optimizer, *nets.counts(api, warmup=2, total=7), initial_lr=0.1)

losses, rates = [], []
for number, (x, _, target) in enumerate(nets.batches(24, 5), 1):
    losses.append(module(x, target))
    if number % 3 == 0:
        rates.append(optimizer.get_learning_rate())
        optimizer.step()
        scheduler.step()
        module.lazy_reset_grad()
nets.report(losses=losses, rates=rates, summed=state.parameters["w1"].grad)
