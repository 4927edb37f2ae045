import tomllib

import torch

from sgg.cli.main import main
from sgg.native.library import status
from tests.installing import ROOT


def test_it_shows_versions_devices_and_kernels(capsys):
    assert main(["env"]) == 0
    rows = dict(line.split("  ", 1) for line in capsys.readouterr().out.splitlines())
    assert rows["torch"].strip().split("+")[0] == torch.__version__.split("+")[0]
    assert rows["GPUs"].strip().startswith(f"{torch.cuda.device_count()};")
    assert rows["CPU kernels"].strip() == status().cpu
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"].keys() - {"dev", "docs"}
    assert {f"Extra `{name}`" for name in extras} <= rows.keys()
