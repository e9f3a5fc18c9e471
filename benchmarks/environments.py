"""Settings that the libraries read as a process starts."""

# Peers that allocate their outputs get freed memory back, in huge pages as NumPy's arrays are, so that their
# times hold no page faults.
ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736:glibc.malloc.hugetlb=1"
}
AVX2_CAP = {
    "ONNX_POOLGRAD_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
