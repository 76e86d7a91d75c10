"""The peak memory of `bayesnn train --backbone`, on few and on many photos of mixed sizes."""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import measure
import numpy as np
from PIL import Image


def write_photos(root, count):
    """200 different JPEGs of up to 640 pixels a side, each under many names in one class."""
    generator, files = np.random.default_rng(0), []
    for size in generator.integers(100, 640, (200, 2)):
        small = Image.fromarray(generator.integers(0, 255, (8, 8, 3), dtype=np.uint8))
        small.resize(size.tolist()).save(buffer := io.BytesIO(), "jpeg", quality=30)
        files.append(buffer.getvalue())
    for index in range(count):
        (folder := root / str(index % 10)).mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.jpg").write_bytes(files[index % len(files)])


def peak_and_features(count, backbone):
    """The peak resident memory and the size of the cached features, in MiB."""
    with tempfile.TemporaryDirectory() as name:
        write_photos(Path(name, "photos"), count)
        command = [sys.executable, "-m", "bayesnn", "train", "--data=photos", "--out=run"]
        command += [f"--backbone={backbone}", "--epochs=1", "--no-progress"]
        process = subprocess.Popen(command, cwd=name, env=os.environ | {"XDG_CACHE_HOME": name})
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        (cached,) = Path(name, "bayesnn/features").iterdir()
        return usage.ru_maxrss / 2**10, cached.stat().st_size / 2**20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="wavelets")
    backbone = parser.parse_args().backbone
    rows = [[n, *map(round, peak_and_features(n, backbone))] for n in (5000, 50_000)]
    measure.print_table(rows, ["Photos", "Peak, MiB", "Features, MiB"])
