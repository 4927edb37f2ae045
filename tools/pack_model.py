"""Make a run one of the package's models: python tools/pack_model.py NAME RUN"""

import sys
from dataclasses import replace

from sgg.checkpoints.file import read_checkpoint, write_checkpoint
from sgg.checkpoints.load_model import stored_settings
from sgg.checkpoints.resolve import SHIPPED_WEIGHTS, resolve_checkpoint
from sgg.config.load import read_shipped_config

if __name__ == "__main__":
    path, trained = SHIPPED_WEIGHTS[sys.argv[1]], read_checkpoint(resolve_checkpoint(sys.argv[2]))
    # Neither the optimizer's state nor the paths of the machine that trained it are shipped.
    no_data = {f"DATASETS.{key}": () for key in ("TRAIN", "VAL", "TEST")}
    settings = stored_settings(trained) | no_data | {"DATASETS.VOCABULARY": ""}
    # The thresholds are chosen after training.
    recipe = read_shipped_config(path.with_suffix(".yaml").name)
    settings |= {key: value for key, value in recipe.items() if key.startswith("PREDICT.")}
    write_checkpoint(replace(trained, path=path, settings=settings, training={}))
    print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")
