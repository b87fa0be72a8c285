import cv2
import numpy as np
import pytest


@pytest.fixture(scope="session")
def discs(tmp_path_factory):
    """A YOLO dataset at 10 cm/px: red discs (oak) in every image, and a blue one (pine) in every fourth."""
    root, rng = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    for split, count in (("train", 16), ("val", 8)):
        for directory in ("images", "labels"):
            (root / directory / split).mkdir(parents=True)
        for index in range(count):
            pixels, lines = np.full((96, 96, 3), 60, np.uint8), []
            for position, cell in enumerate(rng.permutation(4)[: rng.integers(2, 5)]):
                label, radius = int(position == 0 and index % 4 == 0), int(rng.integers(10, 16))
                x, y = (np.array(divmod(cell, 2)) * 48 + rng.integers(17, 31, 2)).tolist()
                cv2.circle(pixels, (x, y), radius, (230, 60, 60) if label else (60, 60, 230), -1)
                side = (2 * radius + 1) / 96
                lines.append(f"{label} {(x + 0.5) / 96} {(y + 0.5) / 96} {side} {side}\n")
            cv2.imwrite(str(root / f"images/{split}/{split}{index}.png"), pixels)
            (root / f"labels/{split}/{split}{index}.txt").write_text("".join(lines))
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [oak, pine]\ngsd_m: 0.1\n")
    return root
