"""Other people's operators as NumPy functions. These, their inputs and attributes have the nodes' names.

Two kinds are here: onnxruntime-training's nodes, and the standard ones that onnx.reference gets wrong or
runs too slowly. A function with a keyword `opset` or `output_count` is also told that about its node.
"""
