"""The names of the suites and their contenders, as the tables show them."""

BACKWARD, BOTH, FORWARD, CAPPED, SCALING = SUITES = ("backward", "both", "forward", "avx2", "scaling")
GPU = "gpu"

OURS = "ours"
OURS_LAST = "ours CL"
FLOAT16, BFLOAT16 = HALVES = ("ours f16", "ours bf16")
FROM_INDICES = "ours from indices"
FROM_X = "ours from X"
STANDARD = "standard"
FLOOR = "floor"

PYTORCH = "PyTorch"
PYTORCH_LAST = "PyTorch CL"
ONEDNN = "oneDNN"
ONEDNN_BLOCKED = "oneDNN blocked"
PEERS = (PYTORCH, PYTORCH_LAST, ONEDNN, ONEDNN_BLOCKED)
STOCK = "onnxruntime"

TEN_BATCHES = "10x batch"
TEN_PLANES = "10x plane"
