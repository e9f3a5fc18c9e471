from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.shape_inference import infer_model, is_own_symbol
from onnx_poolgrad.io.models import load_model
from tests.support.graphs import parse


def test_nodes_that_look_alike_keep_their_own_shapes():
    model = load_model(
        parse("""g (float[n,m] a, float[p,q] b, float[k,k] c) => ()
        <int64[1] first = {0}, int64[1] last = {2}> {
            ta = Transpose(a)  tb = Transpose(b)  tc = Transpose(c)  same = Transpose<perm=[0,1]>(a)
            u0 = Unsqueeze(a, first)  u2 = Unsqueeze(a, last)
            za = NonZero(a)  zb = NonZero(b)
        }""")
    )
    infer_model(model)
    dims = {name: fact_of(value).dims for name, value in named_values(model.graph).items()}
    assert [dims[name] for name in ("ta", "tb", "tc", "same")] == [
        ["m", "n"],
        ["q", "p"],
        ["k", "k"],
        ["n", "m"],
    ]
    assert (dims["u0"], dims["u2"]) == ([1, "n", "m"], ["n", "m", 1])
    assert is_own_symbol(dims["zb"][1]) and dims["za"][1] != dims["zb"][1]
