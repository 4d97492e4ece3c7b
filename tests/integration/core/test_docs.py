"""The code in the README and the manual runs, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.harness import distributed
from tests.launching.commands import finished, write
from tests.reference import assert_same

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs_on_two_processes_without_a_warning(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    command = [sys.executable, "-m", "paceline", "launch", "-n", "2", "page.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr.lower()


def test_the_readmes_first_script_prints_one_checksum(tmp_path):
    """With the README's own commands, and the threads that each of them gets."""
    text = PAGES[0].read_text()
    write(tmp_path / "same.py", re.search(r"^```python\n(.*?)^```", text, re.M | re.S)[1])
    *runs, check = re.findall(r"^((?:python|paceline) .*same\.py)", text, re.M)
    printed = [
        finished(*command.split(), folder=tmp_path, OMP_NUM_THREADS=None, PATH=PATH)
        for command in (*runs, check)
    ]
    assert len(runs) == 3 and len(set(printed[:3])) == 1
    assert re.fullmatch(r"[0-9a-f]{32}\n", printed[0])
    assert "agree bit for bit" in printed[3]


@distributed(2, 3, fresh=True)
def test_the_contrastive_recipe_matches_one_loss_over_the_whole_step(world):
    torch.set_default_dtype(torch.float64)
    text = (ROOT / "docs" / "recipes.md").read_text()
    setup, recipe, *_ = re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)
    ours, plain = {}, {}
    exec(setup + recipe, ours)
    exec(setup + recipe.partition("for step in")[0], plain)
    optimizer = torch.optim.AdamW(plain["encoder"].parameters())
    for step in plain["steps"]():
        whole = torch.cat(world.gather(step.batches)).to(world.device)
        plain["contrastive"]([plain["embed"](whole)]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(ours["encoder"].state_dict(), plain["encoder"].state_dict())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
