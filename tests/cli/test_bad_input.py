"""Each bad file gets exit 2 and one line that names the cause, and the old output stays as it was."""

import io
import os
import pickle
import re
import resource
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from onnx_poolgrad.format.keys import FORMAT_KEY
from onnx_poolgrad.graph.domains import DOMAIN
from tests.support.corpus import Case
from tests.support.graphs import parse
from tests.support.model_files import call_chain, contents, nested_ifs, save_external, weighted_model

LENET = Case("lenet_avg")
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def holding(data):
    return lambda path: path.write_bytes(data)


def text_model(body, outputs="y"):
    return holding(parse(f"g (float[2] x) => ({outputs}) {body}", domains=["local"]).SerializeToString())


def changed(change):
    def write(path):
        change(model := weighted_model())
        path.write_bytes(model.SerializeToString())

    return write


def external(entries=None, then=lambda data: None):
    """A model with a data file, whose reference to it is then changed, or the file itself."""

    def write(path):
        model = onnx.load(save_external(weighted_model(), path), load_external_data=False)
        data = path.with_name("weights.bin")
        (path.parent.parent / "secret").write_bytes(data.read_bytes())
        for entry in model.graph.initializer[0].external_data:
            entry.value = (entries or {}).get(entry.key, entry.value).format(parent=path.parent.parent)
        path.write_bytes(model.SerializeToString())
        then(data)

    return write


def link_outside(data):
    data.unlink()
    data.symlink_to("../secret")


def pytorch_checkpoint(path):
    import torch

    torch.save({"weight": torch.ones(3)}, path)


def ort_file(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(str(LENET.forward), options, ["CPUExecutionProvider"])


def over_two_gigabytes(path):
    path.write_bytes(b"\x08\x08")
    os.truncate(path, 2**31 + 1)


def huge_sparse_tensor(model):
    values, indices = (
        onnx.numpy_helper.from_array(np.zeros(1, kind), "s") for kind in (np.float32, np.int64)
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2**20, 2**20]))


def npz_bytes(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def npz_claiming_petabytes(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("input.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (2**50,)}
        )


class Trap:
    def __reduce__(self):
        return pytest.fail, ("an .npz file was unpickled",)


SMALL = weighted_model().SerializeToString()
RECURSIVE = '{ y = local.f(x) } <domain: "local", opset_import: ["local": 1]> f (a) => (b) { b = local.f(a) }'

# What any kind of input may be instead.
WRONG_FILES = {
    "missing": (lambda path: None, "no such file"),
    "empty": (holding(b""), "empty"),
    "directory": (lambda path: path.mkdir(), "directory"),
    "pipe": (os.mkfifo, "not a regular file"),
    "LFS pointer": (holding(LFS_POINTER), "Git LFS pointer"),
    "PyTorch checkpoint": (pytorch_checkpoint, "PyTorch checkpoint"),
    "pickle": (holding(pickle.dumps({}, 2)), "pickle"),
    "web page": (holding(b"<!DOCTYPE html><title>404</title>"), "web page"),
}

BAD_MODELS = WRONG_FILES | {
    "text": (holding(b"hello\n"), "not an ONNX model: it is text"),
    "noise": (holding(np.random.default_rng(0).bytes(999)), "not an ONNX model"),
    ".ort": (ort_file, r"an \.ort file"),
    ".npz": (holding(npz_bytes(x=1)), r"\.npz archive"),
    "training checkpoint": (holding((LENET.folder / "checkpoint").read_bytes()), "as --checkpoint"),
    "cut in the graph": (holding(SMALL[:5000]), "truncated"),
    "cut before the graph": (holding(SMALL[:2]), "no graph.*truncated"),
    "cut after the graph": (changed(lambda model: model.ClearField("opset_import")), "no opset.*truncated"),
    "over 2 GB": (over_two_gigabytes, "over 2 GB"),
    "cycle": (text_model("{ a = Add(x, b)  b = Neg(a)  y = Neg(b) }"), "cycle: (Add node 'a'|Neg node 'b')"),
    "recursion": (text_model(RECURSIVE), "'f' calls itself"),
    "undefined input": (text_model("{ y = Add(x, ghost) }"), "'ghost', which is undefined"),
    "undefined output": (text_model("{ z = Neg(x) }"), "'y' is undefined"),
    "pool without input": (text_model("{ y = MaxPool<kernel_shape=[2]>() }"), "'y' has no input"),
    "duplicate value": (text_model("{ y = Neg(x)  y = Abs(x) }"), "'y' is defined twice"),
    "duplicate weight": (
        changed(lambda model: model.graph.initializer.extend(weighted_model(2).graph.initializer)),
        "'weight' is defined twice",
    ),
    "duplicate attribute": (text_model("{ y = Elu<alpha=1.0, alpha=2.0>(x) }"), "'alpha' twice"),
    "mistyped attribute": (
        text_model('{ y = Elu<alpha="big">(x) }'),
        "alpha has the type STRING, expected FLOAT",
    ),
    "name not UTF-8": (holding(SMALL.replace(b"weight", b"we\xffght")), "not valid UTF-8"),
    "short weight": (changed(lambda model: model.graph.initializer[0].dims.append(2)), "'weight' is damaged"),
    "negative size": (changed(lambda model: model.graph.initializer[0].dims.append(-1)), "impossible shape"),
    "huge sparse tensor": (changed(huge_sparse_tensor), "limit of 1 GiB"),
    "training_info": (changed(lambda model: model.training_info.add()), "training_info"),
    "newer format": (
        changed(lambda model: model.metadata_props.add(key=FORMAT_KEY, value="3")),
        f"{FORMAT_KEY} version 3.*upgrade",
    ),
    "newer operators": (
        changed(lambda model: model.opset_import.add(domain=DOMAIN, version=2)),
        "opset 2.*upgrade",
    ),
    "nested too deep": (lambda path: path.write_bytes(nested_ifs(31).SerializeToString()), "limit is 30"),
    "nested past protobuf": (
        lambda path: path.write_bytes(nested_ifs(40).SerializeToString()),
        "limit of 30",
    ),
    "calls too deep": (holding(call_chain(65).SerializeToString()), "limit of 64"),
    "calls that multiply": (holding(call_chain(40, calls_each=2).SerializeToString()), "1,000,000 nodes"),
    "data file missing": (external(then=lambda data: data.unlink()), r"weights\.bin is missing"),
    "data file short": (external(then=lambda data: os.truncate(data, 100)), r"weights\.bin is truncated"),
    "data of another length": (external({"length": "8"}), "does not match"),
    "data offset negative": (external({"offset": "-4"}), "offset '-4'"),
    "data offset not a number": (external({"offset": "four"}), "four"),
    "data above the folder": (external({"location": "../secret"}), "outside the model's folder"),
    "data at an absolute path": (external({"location": "{parent}/secret"}), "outside the model's folder"),
    "data behind a link": (external(then=link_outside), "outside the model's folder"),
}

BAD_ARRAYS = WRONG_FILES | {
    ".npy": (holding(b"\x93NUMPY\x01\x00"), r"a NumPy \.npy file"),
    "truncated": (holding(npz_bytes(input=np.zeros(99))[:-30]), "truncated"),
    "objects": (holding(npz_bytes(input=np.array([Trap()]))), "'input' holds pickled Python objects"),
    "petabytes": (npz_claiming_petabytes, r"has the shape \[1125899906842624\]"),
}

BAD_CHECKPOINTS = WRONG_FILES | {
    "truncated": (holding((LENET.folder / "checkpoint").read_bytes()[:900]), "truncated"),
    "another model's": (holding((Case("resnet_bn").folder / "checkpoint").read_bytes()), "another model"),
    "a model": (holding(SMALL), "did not write it"),
}


@pytest.fixture
def folder(tmp_path_factory):
    """Its name must not hold the test's, or the path in a message would match the cause."""
    folder = tmp_path_factory.mktemp("case") / "files"
    folder.mkdir()
    (folder / "out.onnx").write_bytes(b"days of training")
    return folder


def assert_refused(arguments, cause, folder, capfd):
    def state():
        return {path.name: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in folder.iterdir()}

    before = state()
    capfd.readouterr()
    assert main([str(argument) for argument in arguments]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "unexpected" not in line
    assert re.match(f"onnx-poolgrad: error: .*({cause})", line, re.IGNORECASE), line
    assert state() == before


@pytest.mark.parametrize(("make", "cause"), BAD_MODELS.values(), ids=BAD_MODELS)
def test_a_bad_model(make, cause, folder, capfd):
    make(model := folder / "model.onnx")
    output = ("-o", folder / "out.onnx")
    np.savez(folder / "data.npz", x=np.zeros(2))
    for arguments in (
        ("rewrite", model, *output),
        ("inspect", model, "--json"),
        ("check", model),
        ("export", model, *output),
        ("train", model, "--data", folder / "data.npz", *output),
    ):
        assert_refused(arguments, cause, folder, capfd)
    for function in (
        pg.rewrite,
        pg.create_session,
        pg.reference.evaluator,
        pg.export_training_graph,
        pg.Trainer,
    ):
        with pytest.raises(pg.PoolGradError, match=cause):
            function(model)


@pytest.mark.parametrize(("make", "cause"), BAD_ARRAYS.values(), ids=BAD_ARRAYS)
def test_bad_arrays(make, cause, folder, capfd):
    make(folder / "data.npz")
    assert_refused(("check", LENET.forward, "--inputs", folder / "data.npz"), cause, folder, capfd)


@pytest.mark.parametrize(("make", "cause"), BAD_CHECKPOINTS.values(), ids=BAD_CHECKPOINTS)
def test_a_bad_checkpoint(make, cause, folder, capfd):
    make(folder / "weights")
    arguments = ("rewrite", LENET.training, "--checkpoint", folder / "weights", "-o", folder / "out.onnx")
    assert_refused(arguments, cause, folder, capfd)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("{folder}", "is a directory"),
        ("{folder}/new/", "is a directory"),
        ("{folder}/absent/out.onnx", "absent does not exist"),
        ("{folder}/out.onnx/inner.onnx", "does not exist"),
        ("{folder}/" + "n" * 300, "too long"),
        ("", "not a file name"),
    ],
)
def test_a_bad_output_path(output, cause, folder, capfd):
    assert_refused(("rewrite", LENET.training, "-o", output.format(folder=folder)), cause, folder, capfd)


def test_the_output_is_the_inputs_data_file(folder, capfd):
    model = save_external(weighted_model(), folder / "model.onnx")
    assert_refused(("rewrite", model, "-o", folder / "weights.bin"), "input model's weights", folder, capfd)


def test_a_disk_that_fills_up(folder):
    before = contents(folder)
    result = subprocess.run(
        [sys.executable, "-m", "onnx_poolgrad", "rewrite", LENET.training, "-o", folder / "out.onnx"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert result.stderr == f"onnx-poolgrad: error: cannot write {folder / 'out.onnx'}: File too large\n"
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        (None, "got NoneType"),
        (3, "got int"),
        (SMALL, "got bytes"),
        (weighted_model().graph, "GraphProto"),
        (ir.from_proto(weighted_model()), "onnx_ir.*Model"),
        (onnx.ModelProto(), "no graph"),
        ("a\0b", "not a file name"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else type(value).__name__,
)
def test_a_wrong_argument(argument, cause):
    with pytest.raises(pg.PoolGradError, match=cause):
        pg.rewrite(argument)


def test_a_proto_without_its_external_data(tmp_path):
    model = onnx.load(save_external(weighted_model(), tmp_path / "model.onnx"), load_external_data=False)
    with pytest.raises(pg.PoolGradError, match=r"'weights\.bin'.*pass the model's path"):
        pg.rewrite(model)
