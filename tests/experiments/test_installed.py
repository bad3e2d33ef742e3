"""fedsim from a wheel, with other people's defenses and attacks, in a folder far from the checkout."""

import os
import re
import runpy
import subprocess
import sys

import pytest

from fedsim import check_attack, check_defense
from tests.experiments.plain import flat
from tests.experiments.running import observations, results, script, write_config
from tests.helpers import ROOT

DOCS = "".join((ROOT / "docs" / page).read_text() for page in ("add-a-defense.md", "extending.md"))
EXAMPLES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", DOCS, re.DOTALL))
OUTSIDE_PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "outside"
version = "1"
[project.entry-points."fedsim.defenses"]
silence = "outside:Silence"
"""
SILENCE = """
from fedsim import Defense

class Silence(Defense):
    level: float = 0.0

    def protect(self, update, generator):
        return {name: tensor * 0 + self.level for name, tensor in update.items()}
"""


@pytest.fixture
def examples(tmp_path):
    for name, code in EXAMPLES.items():
        (tmp_path / name).write_text(code)
    return tmp_path


def test_the_docs_examples_keep_their_contracts(examples):
    check_defense(runpy.run_path(str(examples / "flip.py"))["Flip"]())
    check_attack(runpy.run_path(str(examples / "loudest.py"))["Loudest"]())


def test_plug_ins_are_found_in_every_way_inside_ray(examples):
    (examples / "project/outside").mkdir(parents=True)
    (examples / "project/pyproject.toml").write_text(OUTSIDE_PROJECT)
    (examples / "project/outside/__init__.py").write_text(SILENCE)
    (examples / "defenses").mkdir()
    (examples / "defenses/dropped_in.py").write_text(SILENCE)
    site = examples / "site"
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, ROOT, examples / "project"], check=True)
    stacks = {
        "file": {"name": "flip.py:Flip", "factor": -2},
        "entry_point": {"name": "silence", "level": 0.25},
        "dropped_in": {"name": "dropped_in", "level": 0.5},
    }
    clients = {name: {"path": "builtin:resume", "defenses": [entry]} for name, entry in stacks.items()}
    config = write_config(examples, clients=clients, attacks=[{"name": "loudest.py:Loudest", "count": 10}])
    env = {"PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"}
    assert (
        str(site) in script(examples, "python", "-c", "import fedsim; print(fedsim.__file__)", env=env).stdout
    )
    done = script(examples, site / "bin/fedsim", "run", config, "--out", "run", env=env)
    assert done.returncode == 0, done.stderr
    seen = observations(examples / "run")
    assert [flat(seen[name].reply()).unique().tolist() for name in ("entry_point", "dropped_in")] == [
        [0.25],
        [0.5],
    ]
    rows = {row["client"]: row for row in results(examples / "run")["attacks"]}
    assert rows["file"]["adaptive"] is True
    assert rows["file"]["token_precision"] == 100
    assert rows["entry_point"]["adaptive"] is False
    assert rows["entry_point"]["not_allowed_for"] == ["silence"]
    assert "non-adaptive" in done.stdout
    listed = script(examples, site / "bin/fedsim", "list", env=env).stdout
    assert all(name in listed for name in ("silence", "dropped_in", "dp_sgd", "lamp"))
