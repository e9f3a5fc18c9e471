"""Runs the manual's snippets: each page's Python blocks and onnx-poolgrad commands, in order."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import onnx
import pytest

import onnx_poolgrad as pg
from models.quickstart import write_stripes
from tests.support.chats import write_chat_examples
from tests.support.corpus import ROOT, Case
from tests.support.images import image_classifier, write_images
from tests.support.tables import write_examples

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(page):
    statements = []
    for language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            statements.append(text)
            continue
        for line in text.replace("\\\n", " ").splitlines():
            if line.startswith("onnx-poolgrad "):
                words = shlex.split(line, comments=True)[1:]
                statements.append(f"from onnx_poolgrad.cli import main as _main\nassert _main({words}) == 0")
    return "\n".join(statements)


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    case = Case("lenet_avg")
    shutil.copytree(case.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "models").symlink_to(ROOT / "models")
    onnx.save(pg.rewrite(case.training, checkpoint=case.folder / "checkpoint"), tmp_path / "step.onnx")
    write_stripes(tmp_path / "data.npz", count=64, seed=0)
    write_stripes(tmp_path / "held_out.npz", count=32, seed=1)
    write_images(tmp_path / "photos", each=4)
    onnx.save(image_classifier(1000, "n, 3, h, w"), tmp_path / "resnet18.onnx")  # A small stand-in.
    write_chat_examples(tmp_path)
    write_examples(tmp_path)
    # In a process of its own, as a snippet may register rules.
    (tmp_path / "snippets.py").write_text(script_of(page), encoding="utf-8")
    done = subprocess.run([sys.executable, "snippets.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("models/*/README.md")], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_manual_names_every_flag():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    pinned = json.loads((ROOT / "tests/public_interface.json").read_text(encoding="utf-8"))
    flags = {line.split()[1] for line in pinned["commands"] if " --" in line} - {"--help", "--output"}
    assert flags - set(re.findall(r"--[\w-]+", manual)) == set()


def test_the_quick_start_shows_the_loss_fall(tmp_path):
    command = [sys.executable, ROOT / "models" / "quickstart.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", done.stdout)]
    assert len(losses) == 8
    assert losses[-1] < losses[0] / 4
