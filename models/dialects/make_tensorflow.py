"""Writes tensorflow_*.onnx: a GradientTape step as tf2onnx converts it, and TensorFlow's own result.

Needs an environment with tensorflow-cpu and tf2onnx. tf2onnx reports the gradient nodes as unsupported and
passes them through.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf
import tf2onnx

HERE = Path(__file__).parent


def net_2d(x):
    x = tf.nn.max_pool2d(x, 3, 2, "SAME")
    x = tf.nn.avg_pool2d(x * x, (3, 2), (2, 1), "SAME")
    x = tf.nn.max_pool2d(x, 2, 1, [[0, 0], [1, 0], [0, 1], [0, 0]])
    x = tf.raw_ops.MaxPoolV2(input=x, ksize=[1, 1, 2, 1], strides=[1, 1, 1, 1], padding="VALID")
    return tf.nn.avg_pool2d(x, 2, 2, "VALID")


def net_3d(x):
    x = tf.nn.max_pool3d(x, 2, 2, "SAME")
    return tf.nn.avg_pool3d(x, (2, 3, 2), (1, 2, 1), "SAME")


def write(name, net, declared_shape, shape):
    signature = [tf.TensorSpec(declared_shape, tf.float32, name="x")]

    @tf.function(input_signature=signature)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = net(x)
            loss = tf.reduce_sum(y * y)
        return {"loss": loss, "x_grad": tape.gradient(loss, x)}

    tf2onnx.convert.from_function(step, signature, opset=17, output_path=str(HERE / f"{name}.onnx"))
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    np.savez(HERE / f"{name}.npz", x=x, **{key: value.numpy() for key, value in step(x).items()})


if __name__ == "__main__":
    write("tensorflow_2d", net_2d, [None, None, None, 3], (2, 13, 10, 3))
    write("tensorflow_3d", net_3d, [None, 5, 8, 7, 2], (2, 5, 8, 7, 2))
