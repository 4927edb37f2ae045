import numpy as np
import pytest

import sgg
from sgg.io.video import Video, video_writer
from sgg.structures.errors import DamagedVideo
from tests.tracking.clips import box_at, find_colours, painted, save_video

FRAMES = [painted([box_at(3 * n)], shift=7 * n) for n in range(30)]
KINDS = {
    "a.mp4": {"movflags": "faststart"},
    "a.mkv": {},
    "a.webm": {"codec": "libvpx"},
    "a.avi": {"codec": "mpeg4"},
}


@pytest.mark.parametrize("name", [*KINDS, "a.ts", "a.h264", "a.flv"])
def test_every_frame_comes_with_its_time(name, tmp_path):
    frames = list(Video(save_video(tmp_path / name, FRAMES, **KINDS.get(name, {}))).frames())
    assert [frame.number for frame in frames] == list(range(30))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) / 10)
    assert find_colours(frames[20].open())[0] == [pytest.approx(box_at(60), abs=2)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_sound_that_outlasts_the_pictures_is_no_damage(name, tmp_path):
    assert len(list(Video(save_video(tmp_path / name, FRAMES[:5], sound=3)).frames())) == 5


def test_a_phones_rotation_is_applied(tmp_path):
    (frame,) = Video(save_video(tmp_path / "a.mov", FRAMES[:1], rotation=-90)).frames()
    assert frame.open().size == (112, 192)
    assert find_colours(frame.open())[0] == [pytest.approx([41, 0, 91, 20], abs=2)]  # clockwise


def test_a_variable_rate_is_read_thinned_and_written(tmp_path):
    times = [0, 0.04, 0.08, 0.5, 0.52, 0.9, 2.0, 2.1]
    path = save_video(tmp_path / "a.mp4", FRAMES[:8], times)
    assert [frame.time for frame in Video(path).frames()] == times
    assert [(f.number, f.time) for f in Video(path, 2).frames()] == [(0, 0), (3, 0.5), (6, 2)]
    with video_writer(tmp_path / "b.mp4") as add:
        for photo, time in zip(FRAMES, times, strict=False):
            add(photo.resize((101, 77)), time)
    assert [frame.time for frame in Video(tmp_path / "b.mp4").frames()] == times


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("is_cut", [True, False])
def test_damage_ends_the_frames_and_says_when(name, is_cut, tmp_path):
    content = (path := save_video(tmp_path / name, FRAMES, **KINDS[name])).read_bytes()
    start, length = len(content) * 3 // 4, len(content) // 12
    path.write_bytes(
        content[:start] + (b"" if is_cut else bytes(length) + content[start + length :])
    )
    read = []
    with pytest.raises(DamagedVideo) as raised:
        read.extend(Video(path).frames())
    assert 5 < len(read) < 28 and f"damaged at {len(read) / 10:.2f} s" in str(raised.value)


def test_a_folder_goes_in_natural_order(tmp_path):
    for name in ("f10.png", "f2.png", "F3.png", "f1.png"):
        FRAMES[0].save(tmp_path / name)
    frames = [(frame.id, frame.time) for frame in Video(tmp_path, 2).frames()]
    assert frames == [("f1.png", 0), ("f2.png", 0.5), ("F3.png", 1), ("f10.png", 1.5)]


def test_what_is_no_video_is_called_what_it_is(tmp_path):
    with pytest.raises(sgg.SggError, match="no video stream, only audio"):
        Video(save_video(tmp_path / "a.mp4", [], sound=1)).count()
    (tmp_path / "b.mp4").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(sgg.SggError, match="Git LFS"):
        list(Video(tmp_path / "b.mp4").frames())
    with pytest.raises(sgg.SggError, match="fps is 0"):
        Video(tmp_path, 0)
