"""Made-up frames and videos."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageDraw

import sgg

COLOURS = ("red", "lime", "blue")


def frame_graph(number, boxes, labels=None, scores=0.9, relations=(), fps=10, **columns):
    return sgg.SceneGraph(
        id=f"f{number}",
        boxes=boxes,
        labels=labels or ["person"] * len(boxes),
        object_scores=None if scores is None else np.ones(len(boxes)) * scores,
        pairs=[(subject, target) for subject, _, target, _ in relations],
        predicates=[predicate for _, predicate, _, _ in relations],
        relation_scores=[score for *_, score in relations],
        **{"video": "clip", "frame": number, "time": fps and number / fps} | columns,
    )


def box_at(x, y=20):
    return [x, y, x + 20, y + 50]


def painted(boxes, colours=COLOURS, size=(192, 112), shift=0):
    """Return boxes of pure colours on a dim texture, which is moved right by `shift`."""
    texture = np.random.default_rng(0).integers(20, 140, (size[1] // 4, size[0] // 4), np.uint8)
    pixels = np.roll(texture.repeat(4, 0).repeat(4, 1), shift, 1)
    photo = Image.fromarray(pixels).convert("RGB")
    for box, colour in zip(boxes, colours, strict=False):
        ImageDraw.Draw(photo).rectangle(box, colour)
    return photo


def walkers(count):
    return [painted([box_at(10 + 2 * n, 4), box_at(150 - 2 * n, 58)]) for n in range(count)]


def find_colours(photo):
    """A detector of what `painted` draws."""
    pixels, boxes = np.asarray(photo).astype(int), []
    for channel in range(3):
        ys, xs = np.nonzero(2 * pixels[..., channel] - pixels.sum(2) > 120)
        if len(xs) > 50:
            boxes.append([xs.min(), ys.min(), xs.max(), ys.max()])
    return boxes, ["person"] * len(boxes), [0.9] * len(boxes)


def save_video(path, frames, times=None, codec="libx264", rotation=0, sound=0, **options):
    """Write frames at 10 a second or at `times`, with `sound` seconds of silence."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=10) if frames else None
        audio = container.add_stream("aac", rate=8000) if sound else None
        if stream:
            stream.width, stream.height = frames[0].size
            if times:
                stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
                stream.codec_context.max_b_frames = 0
            if rotation:
                stream.set_display_rotation(rotation)
            for number, photo in enumerate(frames):
                picture = av.VideoFrame.from_image(photo)
                picture.pts = round(1000 * times[number]) if times else number
                container.mux(stream.encode(picture))
            container.mux(stream.encode())
        if audio:
            silence = np.zeros((1, 8000 * sound), np.float32)
            samples = av.AudioFrame.from_ndarray(silence, format="fltp", layout="mono")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux([*audio.encode(samples), *audio.encode()])
    return path
