"""Where AveragePoolGrad(dY) gets X's shape. A 2x2 pool gives 3x3 for 6x6 and 7x7 alike."""

import pytest
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.errors import UnsupportedError, UsageError
from tests.support.dialects import assert_gives, backward
from tests.support.graphs import parse
from tests.support.small_nets import normal

WINDOW = "<kernel_shape=[2,2], strides=[2,2]>"
POOL, GRAD = f"AveragePool{WINDOW}", f"AveragePoolGrad{WINDOW}"
EVEN, ODD = normal(2, 3, 6, 6), normal(2, 3, 7, 7)
_, DY, DX = backward(lambda x: functional.avg_pool2d(x, 2), ODD)
FEEDS = {"even": EVEN, "odd": ODD, "dy": DY}
STATIC = "float[n,3,6,6] even, float[n,3,7,7] odd, float[n,3,3,3] dy"
SYMBOLIC = "float[n,3,a,b] even, float[n,3,h,w] odd, float[n,3,p,q] dy"


def two_pools(inputs, gradient, outputs="dx", names=("", "")):
    first, second = (f'["{name}"]' if name else "" for name in names)
    return parse(f"""g ({inputs}) => ({outputs}, y_even, y_odd) {{
        {first} y_even = {POOL}(even)
        {second} y_odd = {POOL}(odd)
        {gradient}
    }}""")


def alone(inputs="float[n,c,3,3] dy", output="float[?,?,?,?] dx"):
    return parse(f"g ({inputs}) => ({output}) {{ [back] dx = {GRAD}(dy) }}")


@pytest.mark.parametrize("inputs", [STATIC, SYMBOLIC])
@pytest.mark.parametrize(
    ("gradient", "names"),
    [
        (f'["b_Grad/AveragePoolGrad_0"] dx = {GRAD}(dy)', ("a", "b")),
        (f"y_odd_grad = Identity(dy)  dx = {GRAD}(y_odd_grad)", ("", "")),
        (f"odd_grad_1 = {GRAD}(dy)  dx = Identity(odd_grad_1)", ("", "")),
        (f'["a_Grad/AveragePoolGrad_0"] odd_grad = {GRAD}(dy)  dx = Identity(odd_grad)', ("a", "a")),
    ],
    ids=["node name", "dY's name", "dX's name", "repeated node names"],
)
def test_names_pick_the_forward_node(inputs, gradient, names):
    assert_gives(two_pools(inputs, gradient, names=names), FEEDS, {"dx": DX})


def test_the_forward_node_beats_a_stale_annotation():
    model = two_pools(SYMBOLIC, f'["b_Grad/0"] dx = {GRAD}(dy)', "float[1,3,6,6] dx", ("a", "b"))
    assert_gives(model, FEEDS, {"dx": DX})


@pytest.mark.parametrize(
    ("inputs", "output"), [(STATIC, "float[n,3,7,7] dx"), (SYMBOLIC, "float[n,3,h,w] dx")]
)
def test_an_annotation_picks_among_forward_nodes(inputs, output):
    assert_gives(two_pools(inputs, f"dx = {GRAD}(dy)", output), FEEDS, {"dx": DX})


def test_dy_that_stems_from_one_pool_picks_it():
    gradient = f"like_y = com.microsoft.ReluGrad(dy, ones)  dx = {GRAD}(like_y)  ones = Exp(y_odd)"
    assert_gives(two_pools(SYMBOLIC, gradient), FEEDS, {"dx": DX})


@pytest.mark.parametrize("inputs", [STATIC, SYMBOLIC])
def test_pools_that_may_differ_are_not_guessed_between(inputs):
    with pytest.raises(UnsupportedError, match="several forward nodes"):
        pg.rewrite(two_pools(inputs, f"dx = {GRAD}(dy)"))


def test_pools_of_one_size_need_no_telling_apart():
    model = two_pools("float[m,5,7,7] even, float[n,3,7,7] odd, float[n,3,3,3] dy", f"dx = {GRAD}(dy)")
    assert_gives(model, FEEDS | {"even": normal(1, 5, 7, 7)}, {"dx": DX})
    model = two_pools("float[k,c,7,7] even, float[m,c,7,7] odd, float[n,c,3,3] dy", f"dx = {GRAD}(dy)")
    assert_gives(model, FEEDS | {"even": normal(5, 3, 7, 7), "odd": normal(4, 3, 7, 7)}, {"dx": DX})


def test_the_forward_node_may_be_in_an_enclosing_graph_but_not_a_sibling():
    model = parse(f"""g ({SYMBOLIC}) => (dx, y) <bool yes = {{1}}> {{
        dx = If(yes) <
            then_branch = a () => (float[?,?,?,?] inner) {{ inner = {GRAD}(dy) }},
            else_branch = b () => (float[?,?,?,?] other) {{ other = {POOL}(even) }}
        >
        x = Abs(odd)
        y = {POOL}(x)
    }}""")
    assert_gives(model, FEEDS, {"dx": DX})


def test_a_pool_of_the_gradient_itself_is_not_its_forward_node():
    with pytest.raises(UnsupportedError, match="forward node is not in the model"):
        pg.rewrite(parse(f"g (float[n,c,p,q] dy) => (y) {{ dx = {GRAD}(dy)  y = {POOL}(dx) }}"))


def test_a_chain_of_gradients_with_symbolic_sizes():
    model = parse(f"""g (float[n,c,h,w] x) => (dx) {{
        a = {POOL}(x)  b = {POOL}(a)  c = {POOL}(b)
        db = {GRAD}(c)  scaled = Add(db, db)  da = {GRAD}(scaled)  dx = {GRAD}(da)
    }}""")
    x = normal(1, 2, 23, 18)
    _, dy, dx = backward(lambda x: functional.avg_pool2d(x[..., :16, :16], 8).square().sum().reshape(1), x)
    assert_gives(model, {"x": x}, {"dx": dx / dy})


def test_a_static_annotation_serves_with_any_batch():
    assert_gives(alone(output="float[1,c,7,7] dx"), {"dy": DY}, {"dx": DX})


def test_an_annotation_that_does_not_fit_is_not_used():
    with pytest.raises(UnsupportedError, match=r"declared shape \[\?, \?, 8, 7\] does not fit"):
        pg.rewrite(alone(output="float[n,c,8,7] dx"))


def test_at_stride_one_dy_tells_all():
    model = parse("""g (float[n,c,p,q] dy) => (dx) {
        dx = AveragePoolGrad<kernel_shape=[3,2], pads=[1,0,1,0], count_include_pad=1>(dy)
    }""")
    _, dy, dx = backward(lambda x: functional.avg_pool2d(x, (3, 2), 1, (1, 0)), ODD)
    assert_gives(model, {"dy": dy}, {"dx": dx})


@pytest.mark.parametrize(
    "inputs",
    [
        "float[2,3,7,7] primals_1, float[3,3,3,3] primals_2, float[2,3,3,3] dy",
        "float[n,3,h,w] primals_1, float[3,3,3,3] primals_2, float[n,3,p,q] dy",
    ],
)
def test_a_backward_graph_in_its_own_file(inputs):
    """As experimental-experiment writes it: X is an input that no node reads, and dX has only a rank."""
    model = parse(f"""g ({inputs}) => (float[?,?,?,?] output_0, float[?,?,?,?] output_1) {{
        [avg_pool2d_backward] result = AveragePoolGrad<
            auto_pad="NOTSET", ceil_mode=0, count_include_pad=1,
            kernel_shape=[2,2], pads=[0,0,0,0], strides=[2,2]
        >(dy)
        output_0 = Identity(result)
        output_1 = Neg(primals_2)
    }}""")
    assert_gives(model, {"primals_1": ODD, "primals_2": normal(3, 3, 3, 3), "dy": DY}, {"output_0": DX})


def test_graph_inputs_that_may_differ_are_not_guessed_between():
    with pytest.raises(UnsupportedError, match="several graph inputs"):
        pg.rewrite(alone(STATIC))


@pytest.mark.parametrize(
    ("dy", "advice"),
    [("n,3,3,4", r"\[\?, 3, 6\.\.7, 8\.\.9\].*back=\?,\?,6,8"), ("n,c,p,q", r"2n\.\.2n\+1.*back=\?,\?,H,W")],
)
def test_the_refusal_names_the_node_the_range_and_the_option(dy, advice):
    with pytest.raises(UnsupportedError, match=f"'back'.*{advice}") as refusal:
        pg.rewrite(alone(f"float[{dy}] dy"))
    assert "--x-shape" in str(refusal.value)


@pytest.mark.parametrize("stated", [{"back": [None, None, 7, 7]}, {"dx": (2, 3, 7, 7)}])
def test_a_stated_shape(stated):
    assert_gives(alone(), {"dy": DY}, {"dx": DX}, x_shapes=stated)


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"bak": [None, None, 7, 7]}, "'bak'.*the model has 'back'"),
        ({"back": [None, None, 8, 7]}, "does not fit dY"),
        ({"back": [7, 7]}, "does not fit dY"),
        ({"back": [None, None, None, 7]}, "leaves out a size"),
        ({"back": [1, 1, -7, 7]}, "expected a list of sizes"),
        ({"back": "1,1,7,7"}, "expected a list of sizes"),
        ([[1, 1, 7, 7]], "expected a dict"),
    ],
)
def test_a_wrongly_stated_shape(stated, cause):
    with pytest.raises(UsageError, match=cause):
        pg.rewrite(alone(), x_shapes=stated)
