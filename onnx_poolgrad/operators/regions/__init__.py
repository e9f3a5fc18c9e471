"""The gradients of pooling over boxes."""
