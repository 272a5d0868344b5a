import numpy as np
import pytest
from robust_det import RobustDetector, evaluate
from robust_det.core.instances import Instances
from robust_det.metrics.ap import average_precision
from robust_det.metrics.interval import estimate_share, interval
from robust_det.metrics.matching import Matches
from robust_det.metrics.operating import Counts
from robust_det.metrics.videos import frame_groups

import toy

SIZE = (640, 480)


def scene(seed, shift=0):
    corners = np.random.default_rng(seed).uniform(0, 400, (3, 2)) + shift
    return Instances.from_arrays(np.hstack([corners, corners + 40]), [0, 1, 2])


def groups_of(names, truths):
    groups = frame_groups(names, [SIZE] * len(names), truths)
    return None if groups is None else groups.tolist()


def test_photos_with_running_numbers_are_not_frames():
    assert groups_of([f"{n:06d}.jpg" for n in range(200)], list(map(scene, range(200)))) is None


def test_photos_of_one_centred_object_are_not_frames():
    assert groups_of([f"cat_{n}.jpg" for n in range(200)], [scene(0)] * 200) is None


@pytest.mark.parametrize("pattern", ["drive{}/{}.png", "cam{}_t{}.jpg", "a{}-{}_jpg.rf.9f3e1.jpg"])
def test_moving_objects_show_whole_videos(pattern):
    names = [pattern.format(video, frame) for video in range(4) for frame in range(12)]
    truths = [scene(video, 3 * frame) for video in range(4) for frame in range(12)]
    assert groups_of(names, truths) == np.arange(4).repeat(12).tolist()


def test_names_show_videos_whose_frames_are_far_apart():
    names = [f"clip{video}/{frame}.png" for video in range(3) for frame in range(2)]
    assert groups_of(names, list(map(scene, range(6)))) == [0, 0, 1, 1, 2, 2]


def test_one_video_is_cut_where_its_objects_change_whatever_the_order_given():
    order = np.random.default_rng(0).permutation(100)
    truths = [scene(frame // 25, frame % 25) for frame in order]
    assert groups_of([f"{frame}.png" for frame in order], truths) == (order // 25).tolist()


def image(is_hit):
    return Matches(np.zeros(1, int), np.ones(1), np.array([1023 * is_hit]), np.zeros(1, int))


def test_copies_of_images_leave_the_rates_intervals_as_they_were():
    stills = [image(n % 3 > 0) for n in range(12)]
    frames = [still for still in stills for _ in range(25)]
    groups = np.arange(12).repeat(25)
    before = Counts(stills, None, 0.5, {0: "a"}).operating_point()
    after = Counts(frames, None, 0.5, {0: "a"}, groups).operating_point()
    assert after.intervals["recall"] == pytest.approx(before.intervals["recall"], abs=0.02)
    assert after.intervals["false_alarms"] == pytest.approx(before.intervals["false_alarms"], abs=0.15)
    hits = np.arange(12) % 3 > 0
    resampled = estimate_share(hits.repeat(25), np.ones(300), groups).samples
    assert resampled == pytest.approx(estimate_share(hits, np.ones(12)).samples)


def test_the_interval_of_videos_covers_where_that_of_frames_does_not():
    random = np.random.default_rng(0)

    def videos(count):
        scores = random.random(count)
        stills = [image(random.random() < score)._replace(scores=np.array([score])) for score in scores]
        return [still for still in stills for _ in range(10)]

    true_ap = average_precision(videos(3000))
    held = np.zeros(2)
    for _ in range(30):
        frames = videos(20)
        bounds = [interval(frames, 0, groups) for groups in (np.arange(20).repeat(10), None)]
        held += [bound.low <= true_ap <= bound.high for bound in bounds]
    assert held[0] >= 27
    assert held[1] < 20


def test_a_run_on_frames_says_so_and_has_the_interval_of_its_scenes(tmp_path):
    def run(copies):
        pairs = [toy.scene(seed) for seed in range(6) for _ in range(copies)]
        pairs[:copies] = [(pixels * 0, target) for pixels, target in pairs[:copies]]
        options = {"data_classes": toy.CLASSES, "out": tmp_path / str(copies), "progress": False}
        return evaluate(RobustDetector(toy.adapter()), pairs, attacks="none", **options)

    stills, video = run(1), run(8)
    assert "as 6 videos or blocks of frames" in " ".join(str(video).split())
    assert video["clean_details"]["interval"] == pytest.approx(stills["clean_details"]["interval"], abs=0.1)
