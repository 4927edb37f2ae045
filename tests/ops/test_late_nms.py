import math

import pytest
import torch

from sgg.ops.kernels import nms as kernel
from sgg.ops.nms import late_nms
from sgg.ops.reference import late_nms as plain_late_nms


def make_inputs(count, classes, distinct_values):
    generator = torch.Generator().manual_seed(count)
    table = torch.randint(distinct_values, (count, classes), generator=generator) / distinct_values
    corners = torch.randint(-3, 6, (count, classes, 2), generator=generator)
    sides = torch.randint(-2, 20, (count, classes, 2), generator=generator)
    return table, torch.cat([corners, corners + sides], dim=2).float()


def labels_of(probabilities, boxes=None, threshold=0.5):
    """The kernel's answer, after checking that the plain version gives it too."""
    probabilities = torch.as_tensor(probabilities)
    if boxes is None:
        boxes = torch.tensor([0.0, 0, 9, 9]).expand(*probabilities.shape, 4)
    labels = late_nms(probabilities, boxes, threshold)
    assert labels.dtype == torch.int64
    assert torch.equal(labels, plain_late_nms(probabilities, boxes, threshold))
    return labels.tolist()


@pytest.mark.parametrize("threshold", [0, 0.3, 1])
@pytest.mark.parametrize("distinct_values", [3, 1000])
@pytest.mark.parametrize(("count", "classes"), [(0, 5), (1, 2), (9, 2), (30, 6), (80, 151)])
def test_matches_plain(count, classes, distinct_values, threshold):
    labels = labels_of(*make_inputs(count, classes, distinct_values), threshold)
    assert len(labels) == count
    assert all(1 <= label < classes for label in labels)


def test_the_weaker_of_two_overlapping_boxes_takes_its_second_class():
    assert labels_of([[0.5, 0.3, 0.2], [0.1, 0.8, 0.1]]) == [2, 1]


@pytest.mark.parametrize(("threshold", "labels"), [(0.5, [1, 2]), (0.501, [1, 1])])
def test_the_boxes_of_the_chosen_class_suppress_at_the_threshold(threshold, labels):
    boxes = torch.tensor([0.0, 0, 9, 9]).repeat(2, 3, 1)
    boxes[1, 1, 2] = 4
    assert labels_of([[0, 0.9, 0.1], [0, 0.8, 0.2]], boxes, threshold) == labels


def test_ties_go_to_the_first_row_and_then_the_first_class():
    assert labels_of([[0.25] * 4] * 3) == [1, 2, 3]


def test_underflow_neither_revisits_a_box_nor_gives_the_background():
    assert labels_of([[0.0, 0, 1], [0, 0, 1], [1, 0, 0]]) == [2, 1, 1]


def test_nan_is_no_probability_and_no_overlap():
    assert labels_of([[math.nan] * 3, [0, math.nan, 0.1]]) == [1, 2]
    assert labels_of([[0, 0.9, 0.1]] * 2, torch.full((2, 3, 4), math.nan)) == [1, 1]


def test_opcheck():
    torch.library.opcheck(kernel.late_nms, (*make_inputs(7, 5, 100), 0.5))


def test_bad_arguments_are_named():
    probabilities, boxes = make_inputs(3, 4, 10)
    with pytest.raises(ValueError, match=r"boxes_per_class must have shape \(3, 4, 4\)"):
        late_nms(probabilities, boxes[:, :3], 0.5)
    with pytest.raises(ValueError, match="foreground class"):
        late_nms(probabilities[:, :1], boxes[:, :1], 0.5)


@pytest.mark.cuda
def test_gpu_inputs_give_labels_on_the_gpu():
    probabilities, boxes = make_inputs(30, 6, 1000)
    labels = late_nms(probabilities.cuda(), boxes.cuda(), 0.3)
    assert labels.is_cuda
    assert labels.tolist() == labels_of(probabilities, boxes, 0.3)
