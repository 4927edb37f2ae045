import subprocess
import sys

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
