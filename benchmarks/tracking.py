"""How well and how fast the tracker works: python -m benchmarks.tracking JOB ...

hota VIDEO TRUTH   against ByteTrack on the same detections; needs `pip install trackers`
pans PHOTO ...     ids and flicker on a slow pan over each photo
time VIDEO         what tracking adds to a frame's CPU time
growth             time and memory for ten times the frames, with a detector that costs nothing
"""

import argparse
import itertools
import logging
import multiprocessing
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image, ImageDraw
from tabulate import tabulate

import sgg
from sgg.cli import predict
from sgg.cli.main import main as sgg_main
from sgg.inference.video import VideoPipeline
from sgg.io.video import Video, video_writer
from sgg.structures.boxes import iou
from sgg.structures.events import edges_of
from sgg.structures.graph import SceneGraph
from sgg.tracking.tracker import Tracker

METRICS = ("HOTA", "DetA", "AssA", "IDF1", "MOTA")
THRESHOLDS = np.arange(0.1, 0.6, 0.05)
PAN_FRAMES, PAN_FPS, PAN_WIDTH = 24, 10, 0.8


def recorded(model, video: Video) -> list[tuple]:
    """Return what the tracker is given for each frame, weak detections included."""
    calls = []
    with mock.patch.object(Tracker, "add", lambda _, *given: calls.append(given[:3])):
        list(model.predict_video(video.path))
    return calls


def replayed(tracker: Tracker, calls: list[tuple], embedder=None) -> list[SceneGraph]:
    graphs = []
    for call in calls:
        tracker.add(*call, embedder)
        graphs += tracker.ready()
    return [*graphs, *tracker.ready(ended=True)]


def byte_track(found: list[SceneGraph], threshold: float, weak: bool) -> Iterable[SceneGraph]:
    """Yield ByteTrack's graphs. It gets the detections below its threshold only if `weak`."""
    import supervision
    from trackers import ByteTrackTracker

    tracker = ByteTrackTracker(
        frame_rate=(len(found) - 1) / found[-1].time,
        track_activation_threshold=threshold,
        high_conf_det_threshold=threshold,
    )
    for graph in found:
        graph = graph.select_objects(weak | (graph.object_scores >= threshold))
        rows = np.arange(len(graph.boxes))
        given = supervision.Detections(graph.boxes, confidence=graph.object_scores, class_id=rows)
        linked = tracker.update(given)
        linked = linked[linked.tracker_id >= 0]
        ids = tuple(map(str, linked.tracker_id))
        yield replace(graph.select_objects(linked.class_id), object_ids=ids)


def hota(args: argparse.Namespace) -> None:
    def row(title: str, graphs: Iterable[SceneGraph]) -> list:
        scores = sgg.score(truth, list(graphs), "tracking")
        return [title, *(scores[metric] for metric in METRICS)]

    (path, truth), model = args.paths, sgg.load(names=["person"])
    pipeline = VideoPipeline.of(model.pipeline, {}, args.embedder)
    calls = recorded(model, Video(path))
    found = [graph.select_relations([]) for graph, _, _ in calls]
    rivals = [
        row(f"ByteTrack at {threshold:.2f}, {weak=}", byte_track(found, threshold, weak))
        for threshold, weak in itertools.product(THRESHOLDS, (False, True))
    ]
    rows = [max(rivals, key=lambda each: each[1])]
    rows.append(row("sgg predict", replayed(pipeline.new_tracker(), calls)))
    if embedder := pipeline.embedder:
        rows.append(row("with --embedder", replayed(pipeline.new_tracker(), calls, embedder)))
    rows.append(row("A frame at a time", replayed(pipeline.new_tracker(0), calls)))
    with tempfile.TemporaryDirectory() as folder:
        given, out = f"{folder}/found.jsonl", f"{folder}/out.jsonl"
        sgg.write(given, found)
        for flags in ([], ["--video", str(path)]):
            assert sgg_main(["track", given, "--out", out, *flags]) == 0
            rows.append(row(" ".join(["sgg track", *flags[:1]]), sgg.read(out)))
    print(tabulate(rows, ["Tracker", *METRICS], "github", floatfmt=".3f"))


def pan_counts(plain: list[SceneGraph], tracked: list[SceneGraph], shifts: list[int]) -> Counter:
    """Count the objects that stay in view, those that keep one id, and the edges' switches.

    The objects are those that the model finds in the middle frame without a tracker. One keeps its
    id if a single track covers its place in 90% of the frames, with an IoU of 0.5.
    """
    middle, counts = len(plain) // 2, Counter()

    def fits(graph: SceneGraph, box: np.ndarray, shift: int) -> np.ndarray:
        return iou(graph.boxes + np.array([shift, 0, shift, 0]), box)

    for box in plain[middle].boxes + np.array([shifts[middle], 0] * 2):
        if box[0] >= shifts[-1] and box[2] < plain[0].width:
            covering = Counter(
                graph.object_ids[row]
                for graph, shift in zip(tracked, shifts, strict=True)
                for row in np.flatnonzero(fits(graph, box, shift) >= 0.5)
            )
            counts["in view"] += 1
            counts["one id"] += max(covering.values(), default=0) >= 0.9 * len(tracked)
    # The plain graphs borrow the tracks' ids, so that only their relations are at fault.
    named = []
    for graph, guide in zip(plain, tracked, strict=True):
        overlaps = np.c_[np.full(len(graph.boxes), 0.5), iou(graph.boxes[:, None], guide.boxes)]
        ids = tuple((None, *guide.object_ids)[best] for best in overlaps.argmax(1))
        named.append(replace(graph, object_ids=ids))
    for title, graphs in (("plain", named), ("smoothed", tracked)):
        edges = [edges_of(graph).keys() for graph in graphs]
        counts[f"switches, {title}"] = sum(len(a ^ b) for a, b in itertools.pairwise(edges))
        counts[f"edges, {title}"] = sum(map(len, edges))
    return counts


def pans(args: argparse.Namespace) -> None:
    model, rows = sgg.load(), {}
    for path in args.paths:
        photo = Image.open(path).convert("RGB")
        width = round(photo.width * PAN_WIDTH)
        shifts = [round(n * (photo.width - width) / (PAN_FRAMES - 1)) for n in range(PAN_FRAMES)]
        frames = [photo.crop((x, 0, x + width, photo.height)) for x in shifts]
        with tempfile.TemporaryDirectory() as folder:
            for number, frame in enumerate(frames):
                frame.save(f"{folder}/{number}.bmp")
            tracked = list(model.predict_video(frames if args.live else folder, fps=PAN_FPS))
        rows[path.name] = pan_counts(list(model.predict_many(frames)), tracked, shifts)
    keys = [*max(rows.values(), key=len)]
    rows["All"] = sum(rows.values(), Counter())
    table = [[name, *(counts[key] for key in keys)] for name, counts in rows.items()]
    print(tabulate(table, ["Photo", *keys], "github"))


def frame_time(args: argparse.Namespace) -> None:
    model, seconds = sgg.load(names=args.names), Counter()
    pipeline = VideoPipeline.of(model.pipeline, {}, args.embedder)
    tracker = pipeline.new_tracker()
    owl_vit = model.pipeline.model.detector.owl_vit
    run_network = owl_vit.feature_map

    def timed(name: str, work):
        start, result = time.process_time(), work()
        seconds[name] += time.process_time() - start
        return result

    # The network's pass is the same for both, and its noise would hide the difference.
    def shared_pass(rgb):
        maps[:] = maps or [timed("network", lambda: run_network(rgb))]
        return maps[0]

    owl_vit.feature_map = shared_pass
    for step, frame in enumerate(itertools.islice(Video(args.paths[0]).frames(), args.frames)):
        maps, photo = [], frame.open()
        blank = replace(SceneGraph.empty(frame.id), frame=step, time=frame.time)
        model.predict(photo)
        timed("plain", lambda: model.predict(photo))  # noqa: B023
        timed("tracked", lambda: pipeline.add(tracker, blank, photo))  # noqa: B023
        timed("tracked", lambda: list(pipeline.ready(tracker)))
    timed("tracked", lambda: list(pipeline.ready(tracker, ended=True)))
    whole, added = seconds["network"] + seconds["plain"], seconds["tracked"] - seconds["plain"]
    count = tracker.taken
    print(f"A frame takes {whole / count:.3f} s, and tracking {added / count:.3f} s more: ", end="")
    print(f"{added / whole:.1%}")


def coloured_boxes(photo: Image.Image) -> tuple:
    pixels, boxes = np.asarray(photo)[::4, ::4], []
    for channel in range(3):
        ys, xs = np.nonzero(pixels[..., channel] > 200)
        if len(xs) > 20:
            boxes.append([4 * xs.min(), 4 * ys.min(), 4 * xs.max() + 3, 4 * ys.max() + 3])
    return boxes, ["person"] * len(boxes), [0.9] * len(boxes)


def run_growth(folder: str, frames: int) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of `sgg predict` with all of its outputs."""
    logging.disable()
    model = sgg.load("starter", detector=coloured_boxes)
    model.predict(Image.new("RGB", (64, 64), "red"))
    outputs = f"--out {folder}/{frames}.jsonl --events {folder}/events.jsonl --draw {folder}"
    with mock.patch.object(predict, "load", lambda *_, **__: model):
        start = time.process_time()
        assert sgg_main(["predict", f"{folder}/{frames}.mp4", *outputs.split()]) == 0
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def growth(args: argparse.Namespace) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for frames in (args.frames, 10 * args.frames):
            with video_writer(Path(folder, f"{frames}.mp4")) as add:
                for number in range(frames):
                    photo = Image.new("RGB", (320, 240), "dimgray")
                    for lane, colour in enumerate(("red", "lime", "blue")):
                        x, y = number * (lane + 3) % 400 - 40, 40 + 40 * lane
                        ImageDraw.Draw(photo).rectangle((x, y, x + 30, y + 70), colour)
                    add(photo, number / 25)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows.append([frames, *pool.apply(run_growth, (folder, frames))])
    rows.append([large / small for small, large in zip(*rows, strict=True)])
    print(tabulate(rows, ["Frames", "CPU seconds", "Peak MB"], "github", floatfmt=".4g"))


JOBS = {"hota": hota, "pans": pans, "time": frame_time, "growth": growth}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--embedder", metavar="RUN", help="for hota and time")
    parser.add_argument("--names", nargs="+", default=(), help="for time")
    parser.add_argument("--frames", type=int, default=150, help="for time and growth")
    parser.add_argument("--live", action="store_true", help="for pans: a frame at a time")
    args = parser.parse_args()
    JOBS[args.job](args)


if __name__ == "__main__":
    main()
