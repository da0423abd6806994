"""Masks, boxes, and the rules by which they are scored."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from sklearn.metrics import jaccard_score

from support import CPU, picture, refusal, run_command, train, unscaled
from viewmill.api import UserError
from viewmill.evaluation import segment
from viewmill.evaluation.annotations import Annotated, read_annotations
from viewmill.evaluation.segment import intersection_over_union, overlaps
from viewmill.models.encoders.images import ImageEncoder


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    return train("simclr", folder, tmp_path_factory.mktemp("run"), steps=12)


@pytest.fixture(scope="module")
def mean_average_precision():
    pytest.importorskip("pycocotools")
    from viewmill.evaluation.average_precision import mean_average_precision

    def values(truth, found, numbers):
        estimates = mean_average_precision(truth, [(200, 200)] * len(truth), found, numbers, "bbox")
        assert all(each.low <= each.value <= each.high and each.samples == len(truth) for each in estimates.values())
        return [estimates[name].value for name in ("map", "map50", "map75")]

    return values


def shapes(root, count, seed):
    """Red and blue squares on grey, as a segmentation folder and as a COCO file."""
    generator = np.random.default_rng(seed)
    coco = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "red"}, {"id": 9, "name": "blue"}]}
    for part in ("images", "masks"):
        (root / part).mkdir(parents=True)
    for number in range(count):
        image = Image.new("RGB", (96, 64), "grey")
        mask = Image.new("L", (96, 64))
        kind = number % 2
        left, top = generator.integers(0, 28, 2).tolist()
        corners = [left, top, left + 36, top, left + 36, top + 36, left, top + 36]
        ImageDraw.Draw(image).polygon(corners, ("red", "blue")[kind])
        ImageDraw.Draw(mask).polygon(corners, 1 + kind)
        mask.putpixel((0, 0), 255)
        image.save(root / f"images/{number}.jpg")
        mask.save(root / f"masks/{number}.png")
        coco["images"].append({"id": 100 + number, "file_name": f"{number}.jpg"})
        outline = [corners] if number else [[left, top, left + 36, top + 36]]  # a polygon of two points
        box = [left, top, 36, 36]
        coco["annotations"].append(
            {"image_id": 100 + number, "category_id": (7, 9)[kind], "bbox": box, "segmentation": outline}
        )
    (root / "boxes.json").write_text(json.dumps(coco))
    return root


def test_segmentation_leaves_out_shared_and_bad_pictures(run, tmp_path, capsys):
    shapes(tmp_path / "train", 12, 0)
    shapes(tmp_path / "test", 4, 1)
    for name in ("copy", "bad_picture", "bad_mask"):
        shutil.copy(tmp_path / "test/images/0.jpg", tmp_path / f"train/images/{name}.jpg")
        shutil.copy(tmp_path / "test/masks/0.png", tmp_path / f"train/masks/{name}.png")
    (tmp_path / "train/images/bad_picture.jpg").write_bytes(b"")
    (tmp_path / "train/masks/bad_mask.png").write_bytes(b"")
    result = run_command(capsys, "eval", "segment", run, "--data", tmp_path, "--untrained", "--json")
    assert result["miou"] > 75 and len(result["iou"]) == 3 and result["untrained"]["miou"] > 50
    assert [result[name] for name in ("bank_images", "shared_images", "bad_files", "miou_samples")] == [12, 1, 2, 4]
    (tmp_path / "test/masks/0.png").unlink()
    assert "no mask" in refusal("eval", "segment", run, "--data", tmp_path)


def test_feature_maps_are_kept_while_they_fit(run, tmp_path, capsys, monkeypatch):
    shapes(tmp_path / "train", 8, 0)
    shapes(tmp_path / "val", 2, 1)
    reading = Mock(wraps=segment.read_picture)
    monkeypatch.setattr(segment, "read_picture", reading)

    def reads_and_result(spare):
        reading.reset_mock()
        monkeypatch.setattr(segment, "spare_memory", lambda _: spare)
        result = run_command(capsys, "eval", "segment", run, "--data", tmp_path, "--epochs", 3, "--json")
        return reading.call_count, result

    reads, results = zip(*map(reads_and_result, (2**30, 2**19, 0)), strict=True)
    assert 8 + 2 == reads[0] < reads[1] < reads[2]
    assert results[0] == results[1] == results[2]


def test_black_and_white_masks_score_as_masks_of_0_and_1(run, tmp_path, capsys):
    results = []
    for white, mode in ((1, "L"), (255, "L"), (255, "RGB")):
        root = tmp_path / f"{white}{mode}"
        shapes(root / "train", 4, 0)
        shapes(root / "val", 2, 1)
        for path in root.glob("*/masks/*"):
            inside = np.isin(Image.open(path), (1, 2))
            Image.fromarray((white * inside).astype(np.uint8)).convert(mode).save(path)
        results.append(run_command(capsys, "eval", "segment", run, "--data", root, "--epochs", 5, "--json"))
    assert len(results[0]["iou"]) == 2
    assert results[0] == results[1] == results[2]


def test_intersection_over_union_agrees_with_scikit_learn():
    truth, found = torch.randint(3, (2, 4, 50))
    pictures = np.stack([overlaps(*each, 3) for each in zip(found, truth, strict=True)])
    expected = 100 * jaccard_score(truth.flatten(), found.flatten(), average=None)
    assert intersection_over_union(pictures) == pytest.approx(expected)


def test_detection_with_masks(run, tmp_path, capsys, monkeypatch):
    pytest.importorskip("pycocotools")
    monkeypatch.setattr("viewmill.evaluation.detect.REGIONS", 8)
    files = [shapes(tmp_path / name, count, count) / "boxes.json" for name, count in (("train", 8), ("test", 2))]
    result = run_command(
        capsys, "eval", "detect", run, "--data", files[0], "--val", files[1], "--size", 64, "--epochs", 12, "--json"
    )
    assert result["detector"] == "Mask R-CNN" and result["map50"] > 30 and result["mask_map50"] > 30
    assert result["map_samples"] == 2
    assert "overlap" in refusal("eval", "detect", run, "--data", files[0])


def test_average_precision_agrees_with_pycocotools(mean_average_precision):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    generator = np.random.default_rng(0)
    objects = []
    found = []
    for number in range(1, 80):
        box = generator.uniform(20, 90, 4)
        place = {"image_id": int(generator.integers(12)), "category_id": int(generator.integers(1, 4))}
        objects.append(place | {"id": number, "bbox": box.tolist(), "area": 50, "iscrowd": int(number % 9 == 0)})
        for _ in range(generator.integers(3)):
            found.append(place | {"bbox": (box + generator.normal(0, 5, 4)).tolist(), "score": generator.random()})
    truth = [Annotated(None, []) for _ in range(12)]
    for each in objects:
        truth[each["image_id"]].objects.append(each | {"name": str(each["category_id"])})
    numbers = {"1": 1, "2": 2, "3": 3, "absent": 4}
    ours = mean_average_precision(truth, found, numbers)

    wanted = COCO()
    wanted.dataset = {"info": {}, "images": [{"id": image} for image in range(12)], "annotations": objects}
    wanted.dataset["categories"] = [{"id": number} for number in numbers.values()]
    wanted.createIndex()
    theirs = COCOeval(wanted, wanted.loadRes(found), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    assert ours == pytest.approx(100 * theirs.stats[:3])
    assert mean_average_precision(truth, [], numbers) == [0, 0, 0]


def test_difficult_objects_follow_vocs_rule(mean_average_precision):
    easy = {"name": "cell", "bbox": [150, 150, 30, 30], "iscrowd": 0}
    difficult = {"name": "cell", "bbox": [0, 0, 100, 100], "iscrowd": 0, "difficult": True}

    def ap50(*boxes):
        found = [{"image_id": 0, "category_id": 1, "bbox": box, "score": 1 - at / 10} for at, box in enumerate(boxes)]
        return mean_average_precision([Annotated(None, [easy, difficult])], found, {"cell": 1})[1]

    inside = [[15 * at, 10, 10, 10] for at in range(5)]
    assert ap50(*inside, easy["bbox"]) == pytest.approx(100 / 6)
    assert ap50(difficult["bbox"], [0, 0, 90, 100], easy["bbox"]) == 100


def coco_file(folder, images):
    content = {
        "images": [{"id": number, **image} for number, image in enumerate(images)],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [1, 1, 9, 9]}],
        "categories": [{"id": 1, "name": "thing"}],
    }
    (folder / "boxes.json").write_text(json.dumps(content))
    return folder / "boxes.json"


@pytest.mark.parametrize("ignores_exif", [False, True])
def test_pictures_lie_as_the_stated_sizes_say_they_were_annotated(tmp_path, ignores_exif):
    pytest.importorskip("pycocotools")
    from PIL.ImageOps import exif_transpose

    from viewmill.evaluation.detect import as_annotated

    images = []
    expected = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        picture(0).save(tmp_path / f"{orientation}.png", exif=exif)
        seen = picture(0) if ignores_exif else exif_transpose(Image.open(tmp_path / f"{orientation}.png"))
        images.append({"file_name": f"{orientation}.png", "width": seen.width, "height": seen.height})
        expected.append(np.asarray(seen) / 255)
    encoder = ImageEncoder.untrained("small", unscaled())
    for annotated, pixels in zip(read_annotations(coco_file(tmp_path, images), ()), expected, strict=True):
        np.testing.assert_allclose(as_annotated(annotated, encoder, CPU).permute(1, 2, 0), pixels, atol=1e-6)


def test_a_picture_of_another_size_than_stated_is_refused(tmp_path):
    picture(0).save(tmp_path / "shrunk.jpg")
    with pytest.raises(UserError, match=r"shrunk\.jpg as 160×120, but the picture is 80×60"):
        read_annotations(coco_file(tmp_path, [{"file_name": "shrunk.jpg", "width": 160, "height": 120}]), ())


def test_real_voc_annotations_lose_only_their_two_empty_boxes(real_data):
    splits = [read_annotations(real_data("bccd"), (split,)) for split in ("train", "val", "test")]
    assert list(map(len, splits)) == [205, 87, 72]
    assert sum(len(picture.objects) for split in splits for picture in split) == 4155 + 372 + 361 - 2
