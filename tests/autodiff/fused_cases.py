"""onnxruntime's own operators, in the forms that its optimisers and model builders write."""

import numpy as np

from tests.autodiff.cases import case

TOKENS, HEADS = (2, 3, 16), (2, 2, 2, 8)
ANGLES = np.arange(8.0)[:, None] * np.array([1, 0.5, 0.3, 0.1, 0.7, 0.2, 0.9, 0.4])
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
NARROW_TABLES = {name: table[:, :4].copy() for name, table in TABLES.items()}
PLACES = np.array([[0, 1, 2], [3, 5, 4]])
WEIGHTS = {"x": TOKENS, "w": (16, 48), "c": (48,)}
THREE = {"q": TOKENS, "k": TOKENS, "v": TOKENS}
GROUPED = {"q": (2, 3, 64), "k": (2, 3, 32), "v": (2, 3, 32)}
PROMPT = {"last": np.int32([2, 1]), "total": np.int32([3])}
LATER = {"q": (2, 1, 64), "k": (2, 1, 32), "v": (2, 1, 32), "last": np.int32([3, 2]), "total": np.int32([4])}
EMBEDDINGS = {
    "ids": np.int32([[0, 4, 4], [1, 2, 3]]),
    "words": (5, 4),
    "places": (6, 4),
    "s": (4,),
    "c": (4,),
}


def fused(text, opset=17, **inputs):
    return case(text.replace("@", "com.microsoft."), opset, low=-0.6, high=0.6, **inputs)


def grouped(settings, arguments, **inputs):
    text = f"y, y1, y2 = @GroupQueryAttention<num_heads = 4, kv_num_heads = 2{settings}>({arguments})"
    return fused(text, **inputs)


FUSED_CASES = [
    fused("y = SimplifiedLayerNormalization<epsilon = 0.01>(x, s)", x=TOKENS, s=(16,)),
    fused("y, y1 = SimplifiedLayerNormalization<axis = 1>(x, s)", x=TOKENS, s=(3, 16)),
    *(
        fused(
            'y, "", "", y1 = @SkipLayerNormalization(x, z, s, c, d)',
            opset,
            x=TOKENS,
            z=skip,
            **dict.fromkeys("scd", (16,)),
        )
        for opset, skip in ((16, TOKENS), (17, (3, 16)))
    ),
    fused("y = @SkipSimplifiedLayerNormalization(x, z, s, c)", x=TOKENS, z=TOKENS, s=(16,), c=(16,)),
    fused('y, n = @EmbedLayerNormalization(ids, "", words, places, "", s, c)', **EMBEDDINGS),
    fused(
        "e, n, y1 = @EmbedLayerNormalization(ids, kinds, words, places, segments, s, c, mask, at)"
        " y = @Attention<num_heads = 2>(e, w, d, n)",
        **EMBEDDINGS,
        kinds=np.int32([[0, 0, 1], [0, 1, 1]]),
        segments=(2, 4),
        mask=np.int32([[1, 1, 1], [1, 1, 0]]),
        at=np.int32([[5, 2, 3]]),
        w=(4, 12),
        d=(12,),
    ),
    *(
        fused(f"y = @Attention<num_heads = 2{settings}>(x, w, c, mask)", **WEIGHTS, mask=np.int32(mask))
        for settings, mask in (
            (", scale = 0.7", [3, 2]),
            (", mask_filter_value = -1.0", [3, 2, 1, 0]),
            ("", [3, 2, 1, 3, 5, 1, 3, 6]),
            (", unidirectional = 2", [3, 3]),
            (", unidirectional = 1", [[1, 1, 1], [0, 1, 1]]),
            (", qkv_hidden_sizes = [12, 12, 24]", np.arange(18).reshape(2, 3, 3) % 2),
        )
    ),
    fused('y = @Attention<num_heads = 2>(x, w, c, "", "", a)', **WEIGHTS, a=(1, 2, 3, 3)),
    fused('y, y1 = @Attention<num_heads = 2, unidirectional = 1>(x, w, c, "", p)', **WEIGHTS, p=(2, *HEADS)),
    fused(
        "y = @MultiHeadAttention<num_heads = 2>(q, k, v, c, mask, a)",
        q=TOKENS,
        k=(2, 4, 16),
        v=(2, 4, 8),
        c=(40,),
        mask=np.int32([[1, 1, 1, 0], [1, 0, 1, 1]]),
        a=(2, 1, 3, 4),
    ),
    fused("y = @MultiHeadAttention<num_heads = 2>(q, k, v, c)", q=TOKENS, k=HEADS, v=HEADS, c=(48,)),
    *(
        fused(
            "y = @MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v)",
            **dict.fromkeys("kv", (2, 4, 16)),
            q=(2, steps, 16),
        )
        for steps in (1, 3)
    ),
    fused(
        'y, y1, y2 = @MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v, "", "", "", pk, pv)',
        **THREE,
        pk=HEADS,
        pv=HEADS,
    ),
    grouped("", 'q, k, v, "", "", last, total', **GROUPED, **PROMPT),
    grouped(", local_window_size = 2, softcap = 0.5", 'q, k, v, "", "", last, total', **GROUPED, **PROMPT),
    grouped(", causal = 0, smooth_softmax = 1", 'q, k, v, "", "", last, total', **GROUPED, **PROMPT),
    grouped(
        ", do_rotary = 1, rotary_interleaved = 1",
        'x, "", "", pk, pv, last, total, cos, sin',
        x=(2, 3, 128),
        **dict.fromkeys(("pk", "pv"), np.zeros((2, 2, 0, 16))),
        **PROMPT,
        **TABLES,
    ),
    grouped(
        ", do_rotary = 1",
        'q, k, v, "", "", last, total, cos, sin, at, a, sink',
        **GROUPED,
        **PROMPT,
        **TABLES,
        at=PLACES,
        a=(2, 1, 3, 3),
        sink=(4,),
    ),
    grouped(
        ", do_rotary = 1, scale = 0.6",
        "q, k, v, pk, pv, last, total, cos, sin",
        **LATER,
        **dict.fromkeys(("pk", "pv"), (2, 2, 3, 16)),
        **TABLES,
    ),
    *(
        grouped(
            ", do_rotary = 1, softcap = -1.0",
            "q, k, v, pk, pv, last, total, cos, sin",
            q=(2, steps, 64),
            **dict.fromkeys("kv", np.zeros((2, 0, 32))),
            **dict.fromkeys(("pk", "pv"), (2, 2, 3, 16)),
            **PROMPT,
            **TABLES,
        )
        for steps in (1, 3)
    ),
    grouped(
        ", do_rotary = 1",
        "q, k, v, pk, pv, last, total, cos, sin, at",
        **LATER,
        **dict.fromkeys(("pk", "pv"), (2, 2, 3, 16)),
        **TABLES,
        at=PLACES,
    ),
    fused(
        "y = @RotaryEmbedding<num_heads = 1, rotary_embedding_dim = 8>(x, at, cos, sin)",
        x=TOKENS,
        at=PLACES,
        **TABLES,
    ),
    fused("y = @RotaryEmbedding(x, at, cos, sin)", x=TOKENS, at=PLACES, **NARROW_TABLES),
    fused(
        "y = @RotaryEmbedding<interleaved = 1>(x, at, cos, sin)", x=HEADS, at=np.array([2]), **NARROW_TABLES
    ),
    fused(
        "y = @RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 8>(x, at, cos, sin)",
        x=(2, 3, 24),
        at=PLACES,
        **NARROW_TABLES,
    ),
    fused("y = @FusedMatMul<alpha = 0.5, transBatchA = 1, transB = 1>(x, w)", x=(3, 2, 4), w=(2, 5, 4)),
    fused("y = @TransposeMatMul<transA = 1>(x, w)", x=(2, 4, 3), w=(4, 5)),
    fused(
        'y = @FusedGemm<transB = 1, activation = "LeakyRelu", activation_alpha = 0.3>(x, w, c)',
        x=(3, 4),
        w=(2, 4),
        c=(2,),
    ),
    fused(
        'y = @FusedConv<activation = "HardSigmoid", activation_params = [0.3, 0.4], strides = [2, 1]>'
        "(x, w, c, z)",
        x=(1, 2, 4, 3),
        w=(3, 2, 2, 2),
        c=(3,),
        z=(1, 3, 2, 2),
    ),
]
