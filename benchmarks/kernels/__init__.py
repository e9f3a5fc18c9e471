"""Times the pooling kernels against their peers: `python -m benchmarks.kernels`."""
