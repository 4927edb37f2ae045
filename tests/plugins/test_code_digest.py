"""Which edits make a plug-in another one."""

import pytest

import sgg
from sgg import plugins
from sgg.io.hashing import code_digest

METRIC = """
from sgg.plugins import METRICS, Metric

@METRICS.register("mine")
class Mine(Metric):
    def compute(self):
        {}
"""


@pytest.mark.parametrize(
    ("folder", "entry", "statement", "read", "unread"),
    [
        ("work", "mine.py", "import helper", "helper.py", "other.py"),
        ("work", "mine.py", "from tools.maths import f", "helper.py", "tools/__init__.py"),
        ("work", "pack/mine.py", "from . import near", "pack/near.py", "pack/__init__.py"),
        ("work", "pack/mine.py", "from pack import SIZE", "pack/__init__.py", "pack/near.py"),
        ("site-packages", "pack/mine.py", "import helper, pack.near", "pack/near.py", "helper.py"),
    ],
)
def test_only_an_edit_to_code_that_it_imports_counts(
    folder, entry, statement, read, unread, tmp_path, forgetting_plugins, monkeypatch
):
    files = dict.fromkeys([read, unread, "pack/__init__.py"], "SIZE = 1\n")
    files |= {entry: METRIC.format(statement), "tools/maths.py": "from helper import *\n"}
    for name, text in files.items():
        (path := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path / folder)

    def after_adding(name, text):
        forgetting_plugins()
        (tmp_path / folder / name).write_text(files[name] + text)
        plugins.load_plugin(entry.removesuffix(".py").replace("/", "."))
        return code_digest(plugins.METRICS["mine"])

    first = after_adding(entry, "")
    assert after_adding(entry, "\n\n# a remark\n") == after_adding(unread, "SIZE = 2") == first
    assert len({first, after_adding(read, "SIZE = 2"), after_adding(entry, "SIZE = 2")}) == 3


def test_a_format_of_a_notebook_does_not_stop_reading(scenes, forgetting_plugins):
    members = {"__module__": "a_notebook", "recognises": lambda *_: False, "read": None}
    plugins.FORMATS.register("mine")(type("Mine", (plugins.Format,), members))
    assert len(sgg.read(scenes["DATASETS.TEST"]).table()) == 5
