"""Every output of every command, aimed at each input, at a stranger's file and at a full disk."""

import itertools
import json
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

import sgg
from sgg.cli import demo
from sgg.cli.main import COMMANDS, main
from sgg.data.synthetic import VOCABULARY
from sgg.data.tools import fetching
from sgg.formats.base import FORMATS, WritableFormat
from sgg.formats.vocabulary_file import write_vocabulary
from tests import manual, tiny
from tests.formats import samples
from tests.inference.stand_ins import FREQUENCY, MOTIFS, save_model
from tests.plugins.fixtures import forgetting_plugins  # noqa: F401
from tests.tracking.clips import save_video, walkers

resource = pytest.importorskip("resource")

DATA = ("data.jsonl", "data.vocabulary.json")
PHOTO = "photos/1.jpg"
SCORING = "data.jsonl guesses.jsonl --protocol sgdet --train seen.jsonl"
PREDICTING = "predict --boxes data.jsonl --model model.pth"
FILMING = "predict clip.mp4 --model finder.pth --min-object-score 0 --max-objects 3"
SMALL = "DATASETS.VG_VAL_IMAGES 1 SOLVER.MAX_ITER 1 MODEL.ROI_HEADS.SCORE_THRESH 0.1"
FITTING = " ".join(
    f"--set {key} {value}"
    for key, value in {
        "SOLVER.MAX_ITER": 1,
        "DATALOADER.NUM_WORKERS": 0,
        "INPUT.MAX_SIZE_TRAIN": 64,
        "INPUT.MAX_SIZE_TEST": 64,
    }.items()
)
# The command, the name of its output OUT, and the files that it reads.
JOBS = {
    "convert": (
        "data convert data.jsonl OUT --rename names.json",
        "out.jsonl",
        (*DATA, "names.json"),
    ),
    "split": ("data convert data.jsonl OUT --test-fraction 0.5", "out", DATA),
    "stats": ("data stats data.jsonl --plot OUT", "out.svg", DATA),
    "draw": ("draw data.jsonl --limit 2 --out OUT", "out", (*DATA, PHOTO)),
    "search": ("search data.jsonl circle --top 1 --draw OUT", "out", DATA),
    "score": (f"score {SCORING} --report OUT", "out.html", (*DATA, "guesses.jsonl", "seen.jsonl")),
    "predict": (f"{PREDICTING} --overwrite --out OUT", "out.jsonl", (DATA[0], PHOTO, "model.pth")),
    "resume": (f"{PREDICTING} --out OUT", "out.jsonl.gz", (DATA[0], PHOTO, "model.pth")),
    "features": (f"{PREDICTING} --overwrite --features OUT", "out.h5", (DATA[0], "model.pth")),
    "pictures": (
        f"{PREDICTING} --out g.jsonl --draw-format svg --draw OUT",
        "out",
        (DATA[0], PHOTO),
    ),
    "video": (f"{FILMING} --out OUT", "out.jsonl", ("clip.mp4", "finder.pth")),
    "events": (f"{FILMING} --events OUT", "out.csv", ("clip.mp4",)),
    "track": ("track data.jsonl --events e.jsonl --out OUT", "out.jsonl", (*DATA, PHOTO)),
    "annotated": ("track data.jsonl --out g.jsonl --draw OUT", "out", (DATA[0], PHOTO)),
    "train": ("train --config-file tiny.yaml OUTPUT_DIR OUT", "out", (*DATA, "tiny.yaml")),
    "test": (
        "test --model counts.pth --out OUT DATASETS.TEST data.jsonl",
        "out",
        (*DATA, "counts.pth"),
    ),
    "retrieval": (
        "train --config-file retrieval.yaml DATASETS.TEST data.jsonl RETRIEVAL.EMBED_DIM 4 "
        "DATASETS.CAPTIONS captions.txt RETRIEVAL.TEST_IMAGES 1 RETRIEVAL.VAL_IMAGES 0 "
        "SOLVER.IMS_PER_BATCH 2 SOLVER.MAX_ITER 1 OUTPUT_DIR OUT",
        "out",
        (DATA[0], "captions.txt"),
    ),
    "fit": (f"fit data.jsonl --hold-out 0.4 {FITTING} --out OUT", "out", DATA),
    "table": (
        "table experiment.yaml --out OUT",
        "out",
        ("unseen.jsonl", "experiment.yaml", "tiny.yaml"),
    ),
    "export": (
        f"export counts.pth --check-on {PHOTO} --overwrite --out OUT",
        "out",
        ("counts.pth", PHOTO),
    ),
    "demo": (f"demo --scenes 4 --out OUT {SMALL}", "out", ()),
    "fetch": ("fetch vg150 --no-photos --from copies", None, ("copies/image_data.json",)),
} | {
    name: (f"data convert data.jsonl OUT --to {name}", "out", DATA)
    for name in FORMATS
    if issubclass(FORMATS[name], WritableFormat) and name not in ("graphs", *FORMATS.plugged_in())
}
JOBS["mot"] = ("data convert frames.jsonl OUT --to mot", "out.txt", ("frames.jsonl",))
ONLY_PRINT = {"compare", "env"}
LONG = {"export", "retrieval", "fit", "table", "demo", "pictures", "resume", "events", "annotated"}
every_job = pytest.mark.parametrize(
    "job",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in LONG)) for name in JOBS],
    indirect=True,
)


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    records = tiny.records(manual.write_scenes(folder / DATA[0], range(3)))
    write_vocabulary(folder / DATA[1], VOCABULARY)
    tiny.write_records(folder / "seen.jsonl", records[2:])
    tiny.write_records(folder / "unseen.jsonl", records[:2])
    tiny.write_records(folder / "guesses.jsonl", records)
    tracked = [{"id": 1, "label": "person", "box": [0, 0, 9, 9]}]
    frames = [{"id": str(n), "frame": n, "objects": tracked, "relations": []} for n in range(9)]
    tiny.write_records(folder / "frames.jsonl", frames)
    samples.save_json(folder / "names.json", {"on": "atop"})
    (folder / "captions.txt").write_text("".join(f"{row['id']} a box\n" for row in records))
    samples.user_vg150(folder / "copies")
    save_model(folder / "model.pth", "predcls", MOTIFS)
    save_model(folder / "finder.pth", "sgdet")
    save_video(folder / "clip.mp4", walkers(2))
    save_model(folder / "counts.pth", "predcls", FREQUENCY)
    data = {"DATASETS.TRAIN": ["data.jsonl"], "DATASETS.TEST": ["data.jsonl"], "SOLVER.MAX_ITER": 1}
    settings = json.loads(json.dumps(tiny.TINY | tiny.PROTOCOLS["predcls"] | MOTIFS | data))
    (folder / "tiny.yaml").write_text(yaml.safe_dump({"_BASE_": "scenes_small.yaml"} | settings))
    experiment = {
        "config": "tiny.yaml",
        "data": {"train": "seen.jsonl", "test": "unseen.jsonl"},
        "protocols": ["predcls"],
        "heads": [{"name": "Frequency", "head": "FrequencyPredictor"}],
    }
    (folder / "experiment.yaml").write_text(yaml.safe_dump(experiment))
    return folder


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


class Job:
    """A command, and the user's folder in which it runs."""

    outputs = None

    def __init__(self, name, users_files, capsys):
        self.line, self.out, self.inputs = JOBS[name]
        self._users_files, self._capsys = users_files, capsys
        self.reset()
        self._before = contents()

    def reset(self):
        for path in Path().iterdir():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        # New times, so that these are not the files that the fixture had sgg write.
        shutil.copytree(self._users_files, ".", copy_function=shutil.copy, dirs_exist_ok=True)

    def run(self, out=None):
        """Return the exit status, having checked that the user's files are as they were."""
        out = self.out if out is None else out
        status = main([out if word == "OUT" else word for word in self.line.split()])
        self.said = self._capsys.readouterr().err
        assert "Traceback" not in self.said and (status == 0 or "error: " in self.said), self.said
        assert {path: path.read_bytes() for path in self._before} == self._before, self.said
        assert not [*Path().rglob("*.partial")]
        return status

    def discover(self):
        assert self.run() == 0, self.said
        return {path: len(data) for path, data in contents().items() if path not in self._before}


@pytest.fixture(scope="module")
def found():
    return {}


@pytest.fixture
def job(request, users_files, found, tmp_path, monkeypatch, capsys):
    """A job whose `outputs` has the size of each file that it makes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SGG_DATA_DIR", "out")
    monkeypatch.setattr(demo, "draw_sample_photo", lambda folder: folder)
    monkeypatch.setattr(fetching, "download", None)  # every file is a copy at hand
    job = Job(request.param, users_files, capsys)
    if request.param not in found:
        found[request.param] = job.discover()
        job.reset()
    job.outputs = found[request.param]
    return job


@contextmanager
def disk_full_after(size):
    before, bytecode = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # or half a module is cached
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        sys.dont_write_bytecode = bytecode


def test_every_command_is_walked():
    assert {line.split()[0] for line, _, _ in JOBS.values()} | ONLY_PRINT == set(COMMANDS)


def aim(job, output, source):
    job.reset()
    output.parent.mkdir(parents=True, exist_ok=True)
    output.symlink_to(Path(source).absolute())
    job.run()


@every_job
def test_no_input_is_written(job):
    for source in job.inputs if job.out else ():
        assert job.run(source) == 2
    outputs = [*job.outputs][:3]
    for output, source in zip(outputs, itertools.cycle(job.inputs), strict=False):
        aim(job, output, source)


@pytest.mark.slow
@pytest.mark.parametrize("job", [name for name in JOBS if JOBS[name][2]], indirect=True)
def test_no_input_is_written_through_any_side_file(job):
    pairs = zip(job.outputs, itertools.cycle(job.inputs), strict=False)
    for output, source in (
        pairs if "fit" in job.line else itertools.product(job.outputs, job.inputs)
    ):
        aim(job, output, source)


@every_job
def test_strangers_files_survive_and_the_command_runs_again(job):
    strangers = {path: f"Notes on {path}\n".encode() for path in job.outputs}
    for path, notes in strangers.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(notes)
    while job.run() != 0:  # it names a file, which the user moves away
        now = contents()
        left = [path for path, notes in strangers.items() if now.get(path) == notes]
        named = [path for path in left if path.name in job.said or path.name == "last_checkpoint"]
        assert named, job.said
        for path in named:
            path.rename(f"{path}.moved")
    after = contents()
    assert {*strangers.values()} <= {*after.values()}
    backups = {path for path in after if ".bak" in path.suffix}
    assert job.run() == 0, job.said
    assert {path for path in contents() if ".bak" in path.suffix} == backups, job.said


@every_job
def test_a_full_disk_is_an_error_until_space_is_freed(job):
    for size in (0, max(job.outputs.values()) // 2):
        with disk_full_after(size):
            assert job.run() != 0
        assert "Free some space" in job.said, job.said
    assert job.run() == 0, job.said
    assert not [*Path().rglob("*.bak*")], job.said


@every_job
def test_odd_outputs_are_refused(job):
    os.mkfifo("pipe.html")
    Path("loop.html").symlink_to("loop.html")
    Path("frozen.html").write_text("notes")
    Path("frozen.html").chmod(0o444)
    before = contents()
    odd = ("", "-", "pipe.html", "loop.html", "frozen.html", "x" * 300 + ".html", "a\0.html")
    for out in odd if job.out else ():
        assert job.run(out) == 2, out
    assert Path("pipe.html").is_fifo() and Path("loop.html").is_symlink()
    assert before.items() <= contents().items() and not Path("-").exists()


@pytest.mark.parametrize("job", ["predict"], indirect=True)
def test_a_file_of_a_data_set_named_by_its_folder_is_an_input(job):
    Path("set").mkdir()
    sgg.write("set/train.jsonl", list(sgg.read("data.jsonl")))
    before = Path("set/train.jsonl").read_bytes()
    for flags in ("", " --overwrite"):
        job.line = f"predict --boxes set --model model.pth --out OUT{flags}"
        assert job.run("set/train.jsonl") == 2
        assert "is part of the input" in job.said and "--overwrite" not in job.said
    assert Path("set/train.jsonl").read_bytes() == before


@pytest.mark.parametrize("job", ["vg150"], indirect=True)
def test_the_index_of_another_data_set_stays(job):
    assert job.run("copies") == 2 and "would break that data set" in job.said
    assert not Path("copies/VG_100K").exists()


@pytest.mark.parametrize("job", ["train"], indirect=True)
def test_a_run_folder_keeps_its_config_and_takes_a_copy_of_itself(job):
    Path("mine").mkdir()
    config = Path(shutil.copy("tiny.yaml", "mine/config.yml"))
    names = Path(shutil.copy(DATA[1], "mine/labels.json"))
    Path("mine/metrics.jsonl").write_text('{"epoch": 1}\n')
    job.line = (
        f"train --skip-test --config-file {config} DATASETS.VOCABULARY {names} OUTPUT_DIR OUT"
    )
    assert job.run("mine") == 0 and "config.used.yml" in job.said
    assert config.read_bytes() == Path("tiny.yaml").read_bytes()
    assert names.read_bytes() == Path(DATA[1]).read_bytes()
    assert Path("mine/metrics.jsonl.bak").read_text() == '{"epoch": 1}\n'

    job.line = "train --skip-test --config-file tiny.yaml OUTPUT_DIR OUT"
    assert job.run("first") == 0
    shutil.copytree("first", "copy", copy_function=shutil.copy)
    job.line += " SOLVER.MAX_ITER 2"
    assert job.run("copy") == 0 and not [*Path("copy").glob("*.bak")], job.said


@pytest.mark.usefixtures("forgetting_plugins")
@pytest.mark.parametrize("job", ["convert"], indirect=True)
def test_a_plugins_writer_is_guarded(job):
    plugin = shutil.copy(
        tiny.ROOT / "tests/plugins/piped_format.py", Path("my_pipes.py").absolute()
    )
    job.line = f"data convert data.jsonl OUT --to piped --plugin {plugin}"
    Path("notes.txt").write_text("mine")
    outputs = ("data.jsonl", "my_pipes.py", "notes.txt", "notes.txt")
    assert [job.run(out) for out in outputs] == [2, 2, 0, 0]
    assert [path.read_text() for path in Path().glob("*.bak*")] == ["mine"]
