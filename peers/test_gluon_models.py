"""The pretrained examples give the logits of PyTorch. The weights are downloaded."""

import runpy
from pathlib import Path

import pytest
import torch
import torch_models
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose
from safetensors.torch import load_file

from opreg import np

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.parametrize("hybridize", [False, True], ids=["eager", "hybridized"])


def assert_same_logits(found, expected):
    print(f"largest difference: {abs(found.asnumpy() - expected.numpy()).max():.1e}")
    assert_allclose(found, expected.numpy(), rtol=0, atol=1e-3, strict=True)


def test_resnet18(hybridize):
    example = runpy.run_path(EXAMPLES / "resnet18.py")
    weights = load_file(hf_hub_download(example["WEIGHTS"], "model.safetensors"))
    net, image = example["pretrained"](), example["read_image"]()
    net.hybridize(hybridize)
    assert_same_logits(net(image), torch_models.resnet18(weights, torch.tensor(image.asnumpy())))


def test_gpt2(hybridize):
    example = runpy.run_path(EXAMPLES / "gpt2.py")
    weights = load_file(hf_hub_download(example["MODEL"], "model.safetensors"))
    net = example["pretrained"]()
    net.hybridize(hybridize)
    prompt = [464, 1266, 835, 284, 2193, 257, 3303, 318]
    text = prompt + list(example["generate"](net, prompt, 8))
    positions, caches = torch.arange(len(text)), torch_models.gpt2_caches(len(text))
    expected = torch_models.gpt2(weights, torch.tensor(text), positions, caches)
    assert_same_logits(net(np.asarray([text]))[0], expected)
    assert text[len(prompt) :] == expected[len(prompt) - 1 : -1].argmax(1).tolist()
