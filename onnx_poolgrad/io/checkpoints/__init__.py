"""onnxruntime-training's checkpoints."""
