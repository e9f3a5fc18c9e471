"""The package as a user gets it: packed, and installed in an empty project."""

import contextlib
import shutil
import subprocess

import onnx
import pytest

import onnx_poolgrad as pg
from tests.javascript.hosts import HERE, WORKSPACE, Host, opened_page

BRIDGE = ("bridge.mjs", "in_node.mjs")
PAGE = """<!doctype html><link rel="icon" href="data:,"><script type="module">
import * as pg from "onnx-poolgrad";
import { runSnippet } from "./bridge.mjs";
const loadOrt = (gpu) => (gpu ? import("onnxruntime-web/webgpu") : import("onnxruntime-web/wasm"));
window.runSnippet = (code, args) => runSnippet({ ...pg, loadOrt }, code, args);
</script>"""


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    subprocess.run(["npm", "pack", "--silent", WORKSPACE / "package"], cwd=folder, check=True)
    (folder / "package.json").write_text('{"type": "module"}')
    install = ["npm", "install", "--silent", "--ignore-scripts", "--prefer-offline", "--no-audit"]
    subprocess.run([*install, *folder.glob("*.tgz")], cwd=folder, check=True)
    for name in BRIDGE:
        shutil.copy(HERE / name, folder)
    return folder


@pytest.fixture(scope="session")
def node(project):
    with contextlib.closing(Host(project / "in_node.mjs", folder=project)) as host:
        yield host


@pytest.fixture
def built(tmp_path):
    """Node with the package as `npm run build` left it, which saves packing and installing."""
    (tmp_path / "node_modules").symlink_to(WORKSPACE / "node_modules")
    for name in BRIDGE:
        shutil.copy(HERE / name, tmp_path)
    with contextlib.closing(Host(tmp_path / "in_node.mjs", folder=tmp_path)) as host:
        yield host


@pytest.fixture(scope="session")
def site(project):
    shutil.copy(WORKSPACE / "vite.config.js", project)
    (project / "index.html").write_text(PAGE)
    subprocess.run(
        [WORKSPACE / "node_modules/.bin/vite", "build", "--logLevel=error"], cwd=project, check=True
    )
    return project / "dist"


@pytest.fixture(scope="session")
def page(site):
    with opened_page(site) as host:
        yield host


@pytest.fixture
def exported(tmp_path):
    def export(forward, **options):
        options = {"optimizer": "adamw", "learning_rate": 0.01} | options
        onnx.save(pg.export_training_graph(forward, **options), tmp_path / "step.onnx")
        return tmp_path / "step.onnx"

    return export
