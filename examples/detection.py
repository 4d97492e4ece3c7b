"""Train torchvision's Faster R-CNN to find rectangles, and measure its mean average precision.

    paceline launch -n 3 examples/detection.py

A batch's output is a list of dicts of ragged tensors, which `gather` takes as it is.
Needs torchvision, torchmetrics and pycocotools.
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

import paceline
from paceline import metrics, tracking

SIZE, WIDTH, COLOURS = 64, 32, 3


@dataclass
class Settings:
    """Train and evaluate a small detector on generated images."""

    steps: int = 150
    test_images: int = 50


def picture():
    """One to three rectangles on noise. A rectangle's class is its colour."""
    count = int(torch.randint(1, 4, ()))
    corners = torch.randint(SIZE - 24, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(12, 25, (count, 2))], dim=1)
    colours = torch.randperm(COLOURS)[:count]
    image = torch.rand(COLOURS, SIZE, SIZE) / 4
    for colour, (left, top, right, bottom) in zip(colours, boxes, strict=True):
        image[colour, top:bottom, left:right] = 1
    return image, {"boxes": boxes.to(image.dtype), "labels": colours + 1}


def detector():
    backbone = nn.Sequential()
    for inputs, stride in (COLOURS, 2), (WIDTH, 2), (WIDTH, 1):
        backbone.extend([nn.Conv2d(inputs, WIDTH, 5, stride, padding=2), nn.ReLU()])
    backbone.out_channels = WIDTH
    return FasterRCNN(
        backbone,
        min_size=SIZE,
        max_size=SIZE,
        rpn_anchor_generator=AnchorGenerator(((14, 20),), ((1.0,),)),
        rpn_post_nms_top_n_train=32,
        rpn_post_nms_top_n_test=32,
        box_head=TwoMLPHead(WIDTH * 7 * 7, 64),
        box_predictor=FastRCNNPredictor(64, COLOURS + 1),
    )


def loader(count):
    def collate(samples):
        return [list(column) for column in zip(*samples, strict=True)]

    return DataLoader([picture() for _ in range(count)], 2, collate_fn=collate)


def main(settings):
    world = paceline.init()
    paceline.seed(world, 0)
    model, train_loader, test_loader = detector(), loader(300), loader(settings.test_images)
    engine = paceline.Engine(world, model, torch.optim.AdamW(model.parameters(), 2e-3))

    def loss(batch):
        return paceline.Loss(sum(model(*batch).values()), weight=len(batch[0]))

    steps = paceline.Steps(world, train_loader, batches_per_step=3, max_steps=settings.steps)
    with tracking.Tracker(world, tracking.Progress(len(steps))) as tracker:
        for step in steps:
            tracker.log({"loss": engine.backward(loss, step).loss}, step.index)
            engine.step()

    precision, outputs = MeanAveragePrecision().to(world.device), []
    for found, targets in engine.predict(lambda batch: (model(batch[0]), batch[1]), test_loader):
        precision.update(found, targets)
        outputs.append(found)
    detections = [image for batch in world.gather(outputs) for image in batch]
    values = metrics.compute(world, {"boxes": precision})["boxes"]
    if world.is_main:
        boxes = sum(len(image["boxes"]) for image in detections)
        print(f"{boxes} boxes in {len(detections)} images; mAP {values['map']:.4f}")
    return detections, values


if __name__ == "__main__":
    main(paceline.config.parse(Settings))
