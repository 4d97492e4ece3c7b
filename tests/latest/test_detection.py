"""Needs torchvision and pycocotools."""

import runpy

import torch

from paceline import metrics
from tests.harness import distributed, run
from tests.integration.examples.running import EXAMPLES


def test_faster_rcnn_is_the_same_on_one_and_three_processes():
    def detect(world):
        torch.set_default_dtype(torch.float64)  # Suppressing boxes would magnify any rounding.
        example = runpy.run_path(str(EXAMPLES / "detection.py"))
        return example["main"](example["Settings"](steps=40, test_images=9))

    ((detections, values),) = run(1, detect, fresh=True, timeout=280)
    assert len(detections) == 9 and len({len(image["boxes"]) for image in detections}) > 1
    assert values["map_50"] > 0.2
    for other_detections, other_values in run(3, detect, fresh=True, timeout=280):
        torch.testing.assert_close(other_detections, detections)
        torch.testing.assert_close(other_values, values, atol=0, rtol=0)


@distributed(3)
def test_mean_average_precision_with_tied_scores_masks_and_an_idle_process(world):
    from torchmetrics.detection import MeanAveragePrecision

    def image(row):
        mask = torch.zeros(1, 8, 8, dtype=torch.bool)
        mask[0, row : row + 2, :4] = True
        box = torch.tensor([[0.0, row, 4, row + 2]])
        return {"boxes": box, "masks": mask, "scores": torch.ones(1), "labels": torch.tensor([1])}

    rows = [[0, 4, 4], [0, 0, 4], [4, 0, 4], [0]]  # Row 0 is a hit, so the order decides.
    for batches in rows, rows[:2]:
        ours = MeanAveragePrecision(iou_type=("bbox", "segm"))
        whole = MeanAveragePrecision(iou_type=("bbox", "segm"), sync_on_compute=False)
        for metric, some in (ours, world.split(batches)), (whole, batches):
            for batch in some:
                metric.update([image(row) for row in batch], [image(0) for _ in batch])
        found, expected = metrics.compute(world, {"a": ours})["a"], whole.compute()
        for name in "bbox_map", "segm_map":
            assert 0 < found[name] == expected[name].item() < 1
