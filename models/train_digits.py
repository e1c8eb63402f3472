"""Train digits.onnx on scikit-learn's handwritten digits, and write its held-out data.

Needs torch, onnx, Pillow and scikit-learn.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

HERE = Path(__file__).parent
EPOCHS = 20
BATCH = 64


def convolution(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))


class Digits(nn.Module):
    """A stem, a residual block and a classifier. It takes 8x8 images with ink from 0 to 1."""

    def __init__(self):
        super().__init__()
        self.stem = convolution(1, 16)
        self.block = convolution(16, 16)
        self.widen = convolution(16, 32)
        self.classify = nn.Linear(32 * 4 * 4, 10)

    def forward(self, image):
        x = torch.relu(self.stem(image * 2 - 1))
        x = torch.relu(x + self.block(x))
        x = nn.functional.silu(self.widen(nn.functional.max_pool2d(x, 2)))
        return self.classify(x.flatten(1))


def train(images, labels):
    model = Digits()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = EPOCHS * -(-len(images) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
            schedule.step()
    return model


def main():
    torch.manual_seed(0)
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    seen, held_out, seen_labels, labels = train_test_split(
        images, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    model = train(torch.from_numpy(seen), torch.from_numpy(seen_labels)).eval()
    accuracy = (model(torch.from_numpy(held_out)).argmax(1).numpy() == labels).mean()
    print(f"Accuracy on {len(labels)} held-out digits: {accuracy:.1%}")
    torch.onnx.export(
        model,
        (torch.from_numpy(held_out[:2]),),
        HERE / "digits.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    np.savez_compressed(HERE / "digits_inputs.npz", image=held_out)
    np.save(HERE / "digits_answers.npy", labels.astype(np.uint8))
    Image.fromarray(np.uint8(held_out[0, 0] * 255)).save(HERE / "digit.png")


if __name__ == "__main__":
    main()
