"""Continue a text with distilbert/distilgpt2.

Needs huggingface_hub, and tokenizers 1.0 or later.
"""

import argparse
import re

import opreg
from opreg import nd, np
from opreg.gluon import nn

MODEL = "distilbert/distilgpt2"


class Attention(nn.HybridBlock):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.c_attn = nn.Dense(3 * width, flatten=False)
        self.c_proj = nn.Dense(width, flatten=False)

    def forward(self, x, positions, cache):
        batch, steps, width = x.shape
        parts = self.c_attn(x).reshape(batch, steps, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        query, remembered = parts[0], parts[1:]
        if cache is not None:
            cache[:, :, :, positions] = remembered
            remembered = cache
        keys, values = remembered
        visible = np.arange(keys.shape[2]) <= positions[:, None]
        scores = (query * query.shape[-1] ** -0.5) @ keys.mT
        mixed = nd.softmax(np.where(visible, scores, -np.inf)) @ values
        return self.c_proj(mixed.transpose(0, 2, 1, 3).reshape(batch, steps, width))


class Layer(nn.HybridBlock):
    def __init__(self, width, heads):
        super().__init__()
        self.ln_1 = nn.LayerNorm()
        self.attn = Attention(width, heads)
        self.ln_2 = nn.LayerNorm()
        self.mlp = nn.HybridSequential()
        self.mlp.register_child(nn.Dense(4 * width, flatten=False), "c_fc")
        self.mlp.register_child(nn.GELU("tanh"), "gelu")
        self.mlp.register_child(nn.Dense(width, flatten=False), "c_proj")

    def forward(self, x, positions, cache):
        x = x + self.attn(self.ln_1(x), positions, cache)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.HybridBlock):
    """Maps (batch, steps) tokens to logits. Its attributes have the checkpoint's names."""

    def __init__(self, vocabulary=50257, context=1024, width=768, heads=12, layers=6):
        super().__init__()
        self.context, self.heads, self.width = context, heads, width
        self.wte = nn.Embedding(vocabulary, width)
        self.wpe = nn.Embedding(context, width)
        self.h = nn.HybridSequential()
        self.h.add(*(Layer(width, heads) for _ in range(layers)))
        self.ln_f = nn.LayerNorm()

    def new_caches(self, batch, length):
        """Return room for each layer's keys and values."""
        shape = (2, batch, self.heads, length, self.width // self.heads)
        return [np.zeros(shape, dtype=self.wte.weight.dtype) for _ in self.h]

    def forward(self, tokens, positions=None, caches=None):
        # Positions are an array and caches keep their size, so one graph decodes every step.
        positions = np.arange(tokens.shape[1]) if positions is None else positions
        x = self.wte(tokens) + self.wpe(positions)
        for layer, cache in zip(self.h, caches or [None] * len(self.h), strict=True):
            x = layer(x, positions, cache)
        return self.ln_f(x) @ self.wte.weight.data().T


def pretrained(ctx=None):
    from huggingface_hub import hf_hub_download

    arrays = {}
    for name, array in nd.load(hf_hub_download(MODEL, "model.safetensors")).items():
        name = name.removeprefix("transformer.")
        if "ln_" in name:
            name = name.replace("weight", "gamma").replace("bias", "beta")
        # The checkpoint stores dense weights as (in, out), and each layer's causal mask too.
        if re.search(r"c_\w+\.weight", name):
            arrays[name] = array.T
        elif not name.endswith(".attn.bias"):
            arrays[name] = array
    net = GPT2()
    net.load_dict(arrays, ctx)
    return net


def generate(net, prompt, count, temperature=0.0):
    """Yield `count` tokens that follow the list `prompt`: at temperature 0, the likeliest."""
    caches = net.new_caches(1, len(prompt) + count)
    tokens, done = prompt, 0
    for _ in range(count):
        logits = net(np.asarray([tokens]), np.arange(done, done + len(tokens)), caches)[0, -1]
        token = opreg.random.categorical(logits / temperature) if temperature else np.argmax(logits)
        tokens, done = [token.item()], done + len(tokens)
        yield tokens[0]


def main():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="a device type, such as cpu or gpu")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prompt = tokenizer.encode(options.prompt).ids
    opreg.random.seed(options.seed)
    with opreg.Context(options.device):
        net = pretrained()
        net.hybridize()
        if not 0 < len(prompt) <= net.context - options.tokens:
            parser.error(f"give a prompt, and keep it and --tokens within {net.context} tokens")
        print(options.prompt, end="", flush=True)
        stream = tokenizer.decode_stream(skip_special_tokens=True)
        for token in generate(net, prompt, options.tokens, options.temperature):
            print(stream.step(token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
