"""Tells what a file is from its first bytes, for the message to a user who gave the wrong one."""

from __future__ import annotations

HEAD_BYTES = 4096
"""As much of a file's start as `recognise` looks at."""

# Offset, signature, and what a file with it is.
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer (`git lfs pull` fetches the real file)"),
    (0, b"/annex/objects/", "a git-annex pointer (`git annex get` fetches the real file)"),
    (4, b"ORTM", "an .ort file, onnxruntime's own format (use the .onnx file that it was made from)"),
    (4, b"ODTC", "an onnxruntime-training checkpoint (`rewrite` takes it as --checkpoint)"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (0, b"\x93NUMPY", "a NumPy .npy file"),
    (0, b"\x89HDF", "an HDF5 file"),
    (0, b"\x1f\x8b", "a gzip archive"),
    (0, b"GGUF", "a GGUF file"),
    (8, b'{"', "a safetensors file"),
    *((0, bytes([0x80, protocol]), "a pickle or an old PyTorch checkpoint") for protocol in range(2, 6)),
)


def recognise(head: bytes) -> str | None:
    if not head:
        return "empty"
    if head.startswith(b"PK"):
        if b".pkl" in head or b"/archive_format" in head:
            return "a PyTorch checkpoint"
        return "a NumPy .npz archive" if b".npy" in head else "a zip archive"
    for offset, signature, kind in _SIGNATURES:
        if head.startswith(signature, offset):
            return kind
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "a web page, perhaps from a failed download"
    return "text" if all(byte >= 0x20 or byte in b"\t\r\n" for byte in head) else None
