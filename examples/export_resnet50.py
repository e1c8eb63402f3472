"""Export microsoft/resnet-50 to resnet50.onnx in the current folder. Needs torch and transformers."""

import torch
from transformers import ResNetForImageClassification

torch.onnx.export(
    ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval(),
    (torch.zeros(1, 3, 224, 224),),
    "resnet50.onnx",
    input_names=["image"],
    output_names=["logits"],
    dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
    opset_version=17,
    dynamo=False,
)
