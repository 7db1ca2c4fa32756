"""Trains the CAE by its paper's recipe on the paper's data, and prints the paper's tables.

    python benchmarks/cae_paper.py cvc DIRECTORY      Table 3, on the CVC stereo pairs
    python benchmarks/cae_paper.py kaist DIRECTORY    Tables 4 and 5, on a daytime KAIST drive

The paper does not say how its KAIST test patches relate to its training patches, so each figure
is given for every relation. The defaults take a CPU core half an hour for KAIST, at the paper's
size, and over two hours for CVC; --patches and --epochs reduce them.
"""

import argparse
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from crossband import Matcher
from crossband.cli.commands.train import DatasetSettings, open_samples
from crossband.cli.tables import print_tables
from crossband.models.cae import APPROACHES, Cae
from crossband.models.inference.backend import retain_freed_memory, select_device
from crossband.models.inference.optimization import optimize_network
from crossband.training.config import load_training_config
from crossband.training.evaluation import cae_report, verification
from crossband.training.patch_tasks import PatchBatch, Triplets, compute_patch_losses

CONFIG = load_training_config("cae", "paper")
KAIST_APPROACHES = "1", "4a"  # the only ones in Tables 4 and 5
KAIST_PATCH_COUNT, KAIST_EPOCHS = 3_000, 50
CVC_EPOCHS = 4  # the paper gives none
MIN_INLIERS = 50  # of a CVC pair's homography


def extract_patches(pairs):
    """Return (N, 2, 2, 32, 32), shuffled: each keypoint's positive and negative patch pair."""
    batches = verification.generate_patch_pairs(pairs, Cae.patch_size)
    patches = torch.cat([torch.stack(batch, dim=1) for batch in batches])
    return patches[torch.randperm(len(patches))]


def train_cae(cae, patches, epochs, device):
    positives = patches[:, 0].to(device)
    cae.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.RMSprop(cae.parameters(), CONFIG.learning_rate, alpha=0.9)
    for _ in range(epochs):
        for batch in positives[torch.randperm(len(positives))].split(CONFIG.batch):
            visible, thermal = batch.split(1, dim=1)
            triplets = Triplets(visible, thermal, visible)  # this recipe uses no negatives
            losses = compute_patch_losses(cae, PatchBatch(triplets, None), CONFIG)
            optimizer.zero_grad()
            sum(losses.values()).backward()
            optimizer.step()
    return optimize_network(cae, device)


def generate_tables(title, cae, test_sets, approaches, arguments):
    for relation, patches in test_sets.items():
        patches = patches[: arguments.test_patches]
        batches = (chunk.unbind(1) for chunk in patches.split(verification.BATCH_SIZE))
        metric = partial(cae_report.compute_distances, cae)
        distances = verification.apply_metric(batches, metric, arguments.device)
        for name, tabulate in [
            ("distances", cae_report.tabulate_distances),
            ("by SSIM threshold", cae_report.tabulate_thresholds),
        ]:
            rows = [row for row in tabulate(*distances) if row["approach"] in approaches]
            yield f"{title}; tested on {len(patches)} {relation}: {name}", rows


def reproduce_kaist(pairs, arguments):
    """Train on frames spread over the first two thirds of the drive."""
    split = 2 * len(pairs) // 3
    indices = np.linspace(0, split - 1, min(arguments.frames, split)).astype(int)
    patches = extract_patches([pairs[index] for index in indices])
    count = min(arguments.patches or KAIST_PATCH_COUNT, 3 * len(patches) // 4)
    test_sets = {
        "training patches": patches[:count],
        "other patches of the training frames": patches[count:],
        "patches of other frames": extract_patches(pairs[split:]),
    }
    cae = CONFIG.architecture.build()
    cae.visible = cae.thermal = cae.multimodal_mse = torch.nn.Identity()  # unused here
    cae = train_cae(cae, patches[:count], arguments.epochs or KAIST_EPOCHS, arguments.device)
    title = f"{count} patches of {len(indices)} frames"
    return generate_tables(title, cae, test_sets, KAIST_APPROACHES, arguments)


def reproduce_cvc(pairs, arguments):
    """The paper aligns each pair by hand; these homographies are model-labelled."""
    matcher, aligned = Matcher(device="cpu", search_radius=32), []
    for pair in pairs:
        matches = matcher.match(pair[..., :3], pair[..., 3])
        if len(matches) >= MIN_INLIERS:
            homography, inliers = cv2.findHomography(
                matches.thermal_xy, matches.visible_xy, cv2.RANSAC, 3.0
            )
            if inliers.sum() >= MIN_INLIERS:
                size, border = pair.shape[1::-1], cv2.BORDER_REPLICATE
                thermal = cv2.warpPerspective(pair[..., 3], homography, size, borderMode=border)
                aligned.append(np.dstack([pair[..., :3], thermal]))
    split = 3 * len(aligned) // 4
    patches = extract_patches(aligned[:split])[: arguments.patches]
    test_sets = {
        "training patches": patches,
        "patches of other frames": extract_patches(aligned[split:]),
    }
    title = f"{len(patches)} patches of {split} frames ({len(aligned)} of {len(pairs)} aligned)"
    epochs = arguments.epochs or CVC_EPOCHS
    cae = train_cae(CONFIG.architecture.build(), patches, epochs, arguments.device)
    return generate_tables(title, cae, test_sets, APPROACHES, arguments)


def main():
    experiments = {"cvc": reproduce_cvc, "kaist": reproduce_kaist}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--patches", type=int, help="the training patch count")
    parser.add_argument("--test-patches", type=int, default=16_000)
    parser.add_argument("--frames", type=int, default=81, help="kaist: the training frame count")
    parser.add_argument("--device", type=select_device, default="auto")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    retain_freed_memory()
    with open_samples(DatasetSettings(data=[arguments.directory])) as samples:
        pairs = [sample.load() for sample in samples]
    tables = experiments[arguments.experiment](pairs, arguments)
    print_tables(tables, arguments.json)


if __name__ == "__main__":
    main()
