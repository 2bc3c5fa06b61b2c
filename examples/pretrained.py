"""Diagnose and measure ResNet-18 and DistilGPT2, for the results in docs/diagnosing.md.

    python examples/pretrained.py OUTPUT_DIRECTORY

It requires timm, transformers and scikit-learn (for two sample photographs), and downloads both
models from the Hugging Face Hub.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from matplotlib import pyplot
from sklearn.datasets import load_sample_images

import isometry as iso
import isometry.torch as isot

IMAGE_SIZE = 224
PIXEL_MEAN = 0.45  # ImageNet's statistics, averaged over the color channels
PIXEL_STD = 0.225
LANGUAGE_MODEL_NAME = "distilbert/distilgpt2"


def load_images() -> torch.Tensor:
    """Return scikit-learn's two sample photographs as a resized and normalized batch."""
    pixels = torch.tensor(np.array(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    pixels = torch.nn.functional.interpolate(pixels, size=IMAGE_SIZE, mode="area")
    return (pixels - PIXEL_MEAN) / PIXEL_STD


def analyze_resnet18(output_directory: Path) -> None:
    """Print reports on ResNet-18, trained and untrained, and plot them in `output_directory`."""
    torch.manual_seed(0)
    images = load_images()
    figure, axes = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained", sharey=True)
    for ax, is_pretrained in zip(axes, (True, False), strict=True):
        model = timm.create_model("resnet18.a1_in1k", pretrained=is_pretrained)
        report = isot.diagnose(model, images)
        print(report)
        print(isot.measure(model, images[:1]), end="\n\n")
        label = "Trained" if is_pretrained else "Untrained"
        iso.plot.report(report, ax).set_title(f"{label}: {report.verdict}")
    figure.savefig(output_directory / "resnet18.png", dpi=90)


def analyze_distilgpt2() -> None:
    """Print the Jacobian spectrum of each block of DistilGPT2, and the model's report."""
    model = transformers.AutoModel.from_pretrained(LANGUAGE_MODEL_NAME)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL_NAME)
    token_ids = tokenizer("Deep networks", return_tensors="pt").input_ids
    print(f"{token_ids.numel()} tokens")
    print("| block | mean of s² | spread | median s | largest s | method |")
    for index in range(len(model.h)):
        path = f"h.{index}"
        spectrum = isot.measure(model, token_ids, between=(path, path))
        statistics = (
            math.exp(spectrum.log_mean),
            spectrum.spread,
            spectrum.singular_values.median(),
            spectrum.largest,
        )
        cells = " | ".join(f"{value:.3g}" for value in statistics)
        print(f"| {path} | {cells} | {spectrum.method} |")
    print(isot.diagnose(model, token_ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=Path, help="the directory for resnet18.png")
    analyze_resnet18(parser.parse_args().output_directory)
    analyze_distilgpt2()


if __name__ == "__main__":
    main()
