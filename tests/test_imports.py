"""A command imports no slow library that it does not use."""

import subprocess
import sys

from matplotlib import cbook

import sgg
from tests.inference.stand_ins import save_model, save_photos
from tests.models.test_head_contract import REGISTERED
from tests.tiny import HEAD

PROGRAM = """
import sys
import sgg.evaluation.rules, sgg.formats.api, sgg.formats.event_file, sgg.io.hdf5, sgg.io.video
import sgg.tracking.detections, sgg.visualize.frames, sgg.visualize.gallery, sgg.visualize.text
sgg.formats.api.FORMATS.plugged_in()
print(*sys.modules)
"""
SLOW = "av h5py jinja2 matplotlib networkx pycocotools pygraphviz requests scipy torch"


def test_reading_and_drawing_modules_import_slow_libraries_only_when_used():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True
    )
    assert not {*done.stdout.split()} & {*SLOW.split(), "sgg.formats.builtin.coco"}


PREDICT = """
import sys
from sgg.cli.main import main
def refuse(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(refuse)
status = main(["predict", sys.argv[1], "--device", "cpu"])
print(*sys.modules)
sys.exit(status)
"""
NOT_FOR_A_PHOTO = "onnxruntime sympy timm torch._dynamo torchvision transformers"


def test_the_first_photo_needs_no_network_and_no_other_slow_library():
    photo = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    sgg.load(device="cpu").pipeline.model.detector.load()  # which downloads it, if need be
    done = subprocess.run([sys.executable, "-c", PREDICT, photo], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    graph, modules = done.stdout.splitlines()
    assert '"wearing"' in graph
    assert {*modules.split()} & {*SLOW.split(), *NOT_FOR_A_PHOTO.split()} == {"torch"}


PREDICT_WITH_EACH = """
import sys
from sgg.cli.main import main

photos, *models = sys.argv[1:]
for number, model in enumerate(models):
    out = f"{photos}-{number}.jsonl"
    assert main(["predict", photos, "--model", model, "--device", "cpu", "--out", out]) == 0
    slow = {"torchvision", "sympy", "torch._dynamo"} & {*sys.modules}
    assert not slow, f"{model} imports {slow}"
"""


def test_no_head_on_faster_rcnn_imports_a_slow_part_of_torch(tmp_path):
    models = [
        save_model(tmp_path / f"{head}.pth", "sgdet", {f"{HEAD}.PREDICTOR": head})
        for head in REGISTERED
    ]
    photos = save_photos(tmp_path / "photos", 1)
    subprocess.run([sys.executable, "-c", PREDICT_WITH_EACH, photos, *models], check=True)
