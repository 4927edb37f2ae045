"""Made-up videos in MOTChallenge's rows, and TrackEval's scores of them."""

import numpy as np


def random_rows(random, frames, tracks, *, classes=False):
    """Return the rows of a ground truth and of a tracker that makes every kind of mistake.

    With `classes`, some true tracks are ignored or are distractors, as in MOT17.
    """
    truth, found, next_id = [], [], tracks + 1
    blind = random.random((2, frames + 1)) < 0.05  # frames that are empty on one side
    # A coarse grid gives ties, and IoUs on a threshold. TrackEval settles a tie between a
    # distractor and another box by the order of the file's rows, which graphs do not keep.
    grid = random.choice([1, 1 / 8] if classes else [1, 10, 1 / 8])
    for track in range(1, tracks + 1):
        first = random.integers(1, frames + 1)
        box = np.r_[random.uniform(0, 150, 2), random.uniform(30, 90, 2)]
        speed = np.r_[random.normal(0, 2, 2), 0, 0]
        kind = random.choice([1, 1, 1, 2, 3, 6, 7, 12]) if classes and track > 1 else 1
        flag, own_id = int(track == 1 or random.random() < 0.8), track
        for frame in range(first, min(first + random.integers(5, 60), frames) + 1):
            box = box + speed
            if frame == first or (not blind[0, frame] and random.random() < 0.9):
                truth.append([frame, track, *(box / grid).round() * grid, flag, kind, 1])
            if random.random() < 0.05:
                own_id, next_id = random.choice([next_id, random.integers(1, next_id)]), next_id + 1
            for guess in (own_id, own_id + 10**6):
                if not blind[1, frame] and random.random() < (0.8 if guess == own_id else 0.15):
                    moved = ((box + random.normal(0, 5, 4)) / grid).round() * grid
                    found.append([frame, guess, *moved, random.random(), -1, -1, -1])
    return truth, list({(row[0], row[1]): row for row in found}.values())


def save_video(folder, name, frames, truth, found):
    """Write FOLDER/truth/NAME/gt/gt.txt, its seqinfo.ini, and FOLDER/found/NAME.txt."""
    files = {folder / f"truth/{name}/gt/gt.txt": truth, folder / f"found/{name}.txt": found}
    for path, rows in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(path, rows, "%.10g", ",")
    info = f"[Sequence]\nseqLength={frames}\n"
    (folder / f"truth/{name}/seqinfo.ini").write_text(info, encoding="utf-8")


def trackeval_scores(folder, benchmark, threshold=0.5):
    """Return TrackEval's metrics under our names, for each video and for "all"."""
    import trackeval

    names = sorted(path.name for path in (folder / "truth").iterdir())
    quiet = {"PRINT_CONFIG": False}
    places = {"GT_FOLDER": str(folder / "truth"), "TRACKERS_FOLDER": str(folder)}
    places |= {"TRACKERS_TO_EVAL": ["found"], "TRACKER_SUB_FOLDER": "", "SKIP_SPLIT_FOL": True}
    data = trackeval.datasets.MotChallenge2DBox(
        quiet | places | {"BENCHMARK": benchmark, "SEQ_INFO": dict.fromkeys(names)}
    )
    videos = {
        name: data.get_preprocessed_seq_data(data.get_raw_seq_data("found", name), "pedestrian")
        for name in names
    }
    scores = {name: {} for name in (*names, "all")}
    for cls in (trackeval.metrics.HOTA, trackeval.metrics.CLEAR, trackeval.metrics.Identity):
        metric = cls(quiet | {"THRESHOLD": threshold})
        results = {name: metric.eval_sequence(video) for name, video in videos.items()}
        for name, result in (results | {"all": metric.combine_sequences(results)}).items():
            scores[name] |= {key.removeprefix("CLR_"): np.mean(v) for key, v in result.items()}
    return scores
