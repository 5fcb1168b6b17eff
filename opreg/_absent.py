"""What to use instead of the parts of MXNet that opreg does not have."""

_GRAPH_FILES = "keep the model's code, and use save_parameters() and load_parameters()"
_ADVICE = {
    "io": "use gluon.data.ArrayDataset and gluon.data.DataLoader",
    "cpu_pinned": "use cpu()",
    "npx": "opreg.np is always on, and the neural-network ops are in opreg.nd",
    "contrib": "write it as a Block or an op of your own",
    "model_zoo": "define the network, and give load_parameters() its .params file",
    "export": _GRAPH_FILES,
    "SymbolBlock": _GRAPH_FILES,
    **dict.fromkeys(("kv", "kvstore"), "gluon.Trainer sums gradients over contexts and MPI ranks"),
    **dict.fromkeys(("mod", "module", "model"), "train a gluon.Block with gluon.Trainer"),
    **dict.fromkeys(("image", "img"), "read and resize images with a library such as Pillow"),
    **dict.fromkeys(
        ("datasets", "MNIST", "FashionMNIST", "CIFAR10", "CIFAR100", "ImageFolderDataset"),
        "read the images yourself, and put them in a gluon.data.ArrayDataset",
    ),
}


def missing(owner: str, name: str) -> AttributeError:
    """Return the error for an attribute that `owner` lacks, with advice if MXNet has it."""
    advice = f"; this part of MXNet is not in opreg: {_ADVICE[name]}" if name in _ADVICE else ""
    return AttributeError(f"{owner} has no attribute {name!r}{advice}")


class Absent:
    """Stands for a method of MXNet's. Unlike a `__getattr__`, it slows no other attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> object:
        raise missing(f"{owner.__name__!r} object", self._name)
