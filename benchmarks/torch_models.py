"""The pretrained examples' models in PyTorch, as functions of their checkpoints' tensors."""

import torch
from torch.nn import functional as F


def resnet18(weights, x):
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


def gpt2(weights, tokens, positions, caches):
    """Each layer's cache has shape (2, 12, length, 64), and is written at `positions`."""

    def pair(name):
        return weights[f"transformer.{name}.weight"], weights[f"transformer.{name}.bias"]

    def dense(x, name):
        weight, bias = pair(name)
        return torch.addmm(bias, x, weight)

    def norm(x, name):
        return F.layer_norm(x, (768,), *pair(name))

    table = weights["transformer.wte.weight"]
    x = table[tokens] + weights["transformer.wpe.weight"][positions]
    visible = torch.arange(caches[0].shape[2]) <= positions[:, None]
    for layer, cache in enumerate(caches):
        at = f"h.{layer}"
        parts = dense(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn")
        parts = parts.unflatten(1, (3, 12, 64)).permute(1, 2, 0, 3)
        cache[:, :, positions] = parts[1:]
        mixed = F.scaled_dot_product_attention(parts[0], cache[0], cache[1], visible)
        x = x + dense(mixed.transpose(0, 1).flatten(1), f"{at}.attn.c_proj")
        wide = F.gelu(dense(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc"), approximate="tanh")
        x = x + dense(wide, f"{at}.mlp.c_proj")
    return norm(x, "ln_f") @ table.T


def gpt2_caches(length):
    return [torch.zeros(2, 12, length, 64) for _ in range(6)]
