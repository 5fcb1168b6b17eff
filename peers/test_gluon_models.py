"""The pretrained examples give the logits of PyTorch. The weights are downloaded."""

import runpy
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose
from safetensors.torch import load_file
from torch.nn import functional as F

from opreg import np

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.parametrize("hybridize", [False, True], ids=["eager", "hybridized"])


def assert_same_logits(found, expected):
    print(f"largest difference: {abs(found.asnumpy() - expected.numpy()).max():.1e}")
    assert_allclose(found, expected.numpy(), rtol=0, atol=1e-3, strict=True)


def torch_resnet18(weights, x):
    def convolved(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        roles = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(weights[f"{norm}.{role}"] for role in roles))

    x = F.max_pool2d(convolved(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{at}.downsample.0.weight" in weights else 1
        y = convolved(x, f"{at}.conv1", f"{at}.bn1", stride).relu()
        if stride == 2:
            x = convolved(x, f"{at}.downsample.0", f"{at}.downsample.1", 2)
        x = (convolved(y, f"{at}.conv2", f"{at}.bn2", 1) + x).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def torch_gpt2(weights, tokens):
    def pair(name):
        return weights[f"transformer.{name}.weight"], weights[f"transformer.{name}.bias"]

    def dense(x, name):
        weight, bias = pair(name)
        return x @ weight + bias

    def norm(x, name):
        return F.layer_norm(x, (768,), *pair(name))

    table = weights["transformer.wte.weight"]
    x = table[tokens] + weights["transformer.wpe.weight"][: len(tokens)]
    for at in (f"h.{layer}" for layer in range(6)):
        parts = dense(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn").split(768, dim=1)
        heads = (part.unflatten(1, (12, 64)).transpose(0, 1) for part in parts)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + dense(mixed.transpose(0, 1).flatten(1), f"{at}.attn.c_proj")
        wide = F.gelu(dense(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc"), approximate="tanh")
        x = x + dense(wide, f"{at}.mlp.c_proj")
    return norm(x, "ln_f") @ table.T


def test_resnet18(hybridize):
    example = runpy.run_path(EXAMPLES / "resnet18.py")
    weights = load_file(hf_hub_download(example["WEIGHTS"], "model.safetensors"))
    net, image = example["pretrained"](), example["read_image"]()
    net.hybridize(hybridize)
    assert_same_logits(net(image), torch_resnet18(weights, torch.tensor(image.asnumpy())))


def test_gpt2(hybridize):
    example = runpy.run_path(EXAMPLES / "gpt2.py")
    weights = load_file(hf_hub_download(example["MODEL"], "model.safetensors"))
    net = example["pretrained"]()
    net.hybridize(hybridize)
    prompt = [464, 1266, 835, 284, 2193, 257, 3303, 318]
    text = prompt + list(example["generate"](net, prompt, 8))
    expected = torch_gpt2(weights, torch.tensor(text))
    assert_same_logits(net(np.asarray([text]))[0], expected)
    assert text[len(prompt) :] == expected[len(prompt) - 1 : -1].argmax(1).tolist()
