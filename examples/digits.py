"""Writes scikit-learn's handwritten digits as PNG files, with a train.jsonl and a test.jsonl that name them.

The digits are E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits" (UCI, 1998, CC BY 4.0).

    python examples/digits.py FOLDER TRAINING_ROWS TEST_ROWS
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

QUESTION = "Which digit is this? Answer with the digit alone."


def write_digits(folder: Path, training_rows: int, test_rows: int) -> None:
    digits = load_digits()
    (folder / "images").mkdir(parents=True, exist_ok=True)
    splits = {"train": range(training_rows), "test": range(len(digits.target) - test_rows, len(digits.target))}
    for split, indices in splits.items():
        with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
            for index in indices:
                path = f"images/{index}.png"
                dark_on_white = np.uint8(255 - digits.images[index] * 255 / 16)
                Image.fromarray(dark_on_white).save(folder / path)
                row = {"question": QUESTION, "answer": str(digits.target[index]), "image": path}
                file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    write_digits(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
