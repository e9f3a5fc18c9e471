"""The names that options accept. Kept free of imports, so that `--help` stays quick."""

TARGETS = ("custom", "standard", "extensions")
ENGINES = ("onnxruntime", "webgpu", "openvino", "cuda")
LOSSES = ("cross-entropy", "next-token", "ctc", "mse", "l1", "huber", "bce", "contrastive", "none")
OPTIMIZERS = ("sgd", "adamw")
SCHEDULES = ("cosine", "linear", "constant")
PRECISIONS = ("float32", "mixed")
INFERENCE_NOISES = ("keep", "off")
