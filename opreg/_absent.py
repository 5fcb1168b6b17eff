"""What to use instead of the parts of MXNet that opreg does not have."""

import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from opreg.errors import ArgumentError, warn

_ONLY_FUNCTIONS = ["argmax_channel", "depth_to_space", "space_to_depth", "split_v2"]
_ONLY_FUNCTIONS += ["shape_array", "size_array"]
_TO_DLPACK = ("to_dlpack_for_read", "to_dlpack_for_write")
_CONVERSIONS = ("as_nd_ndarray", "as_np_ndarray")
ARRAY_METHODS = (*_ONLY_FUNCTIONS, *_TO_DLPACK, *_CONVERSIONS)

_DENSE = "arrays are dense; make one with nd.array(), from a SciPy matrix's toarray()"
_ADVICE = {
    "io": "use gluon.data.ArrayDataset and gluon.data.DataLoader",
    "cpu_pinned": "use cpu()",
    "npx": "opreg.np is always on, and the neural-network ops are in opreg.nd",
    "contrib": "write it as a Block or an op of your own",
    "model_zoo": "export the network from MXNet, and read it with gluon.SymbolBlock.imports()",
    **dict.fromkeys(("kv", "kvstore"), "gluon.Trainer sums gradients over contexts and MPI ranks"),
    **dict.fromkeys(("mod", "module", "model"), "train a gluon.Block with gluon.Trainer"),
    **dict.fromkeys(("sparse", "cast_storage", "sparse_retain"), _DENSE),
    **dict.fromkeys(
        ("row_sparse_data", "list_row_sparse_data"),
        "parameters are dense; take rows of data() with nd.take()",
    ),
    **dict.fromkeys(
        ("bind", "simple_bind", "executor"),
        "run a Symbol with eval() or opreg.CachedOp, and train it in a gluon.SymbolBlock",
    ),
    **dict.fromkeys(("callback", "monitor", "mon"), "log from your own gluon.Trainer loop"),
    **dict.fromkeys(
        ("SoftmaxOutput", "LinearRegressionOutput", "LogisticRegressionOutput"),
        "end the network before it, and train with a loss from gluon.loss",
    ),
    **dict.fromkeys(("image", "img"), "use the datasets and transforms of gluon.data.vision"),
    "ImageRecordDataset": "keep the images as files, and read them with ImageFolderDataset",
    "FilterSampler": "use the dataset's filter()",
    **dict.fromkeys(("Rotate", "RandomRotation"), "rotate with Pillow, in a function in Compose"),
    **dict.fromkeys(("viz", "visualization"), "print a Block, or call its summary()"),
    "profiler": "use opreg.profile()",
    "SoftmaxActivation": "use softmax(), with axis=1 for mode='channel'",
    **dict.fromkeys(("MakeLoss", "make_loss"), "call backward() on the loss itself"),
    **dict.fromkeys(("CTCLoss", "ctc_loss"), "use gluon.loss.CTCLoss"),
    "onehot_encode": "use one_hot(indices, depth)",
    "fill_element_0index": "assign to x[nd.arange(len(x)), indices]",
    "boolean_mask": "select rows with x[mask != 0]",
    "index_copy": "assign to x[indices], in a copy of x",
    "reset_arrays": "assign x[:] = 0 for each array, or call zero_grad()",
    "load_frombuffer": "write the bytes to a file, and read it with nd.load()",
    **{
        f"sample_{name}": f"nd.random.{name}() takes arrays as its parameters"
        for name in ("gamma", "normal", "poisson", "uniform")
    },
    "sample_exponential": "use nd.random.exponential(1 / lam)",
    **dict.fromkeys(_TO_DLPACK, "give the array itself to the other library's from_dlpack()"),
    **dict.fromkeys(_CONVERSIONS, "nd and np share one array; drop the call"),
    **dict.fromkeys(("set_recording", "set_training"), "use `with autograd.record():` and its kin"),
    "get_symbol": "call the block on a Symbol, or use opreg.trace()",
    "save_params": "use save_parameters()",
    "load_params": "use load_parameters(), which also reads the files of save_params()",
    "register_op_hook": "use register_forward_hook() on each layer",
    **dict.fromkeys(("set_lr_mult", "set_wd_mult"), "set each Parameter's lr_mult and wd_mult"),
    "get_updater": "use gluon.Trainer",
    # These words are too common to mean a part of MXNet in every module.
    "opreg.nd.crop": "use slice()",
    "opreg.nd.Custom": "declare an op, or use autograd.Function",
    "opreg.nd.RNN": "use the layers of gluon.rnn",
    "opreg.metric.np": "use CustomMetric",
    "opreg.gluon.utils.download": "opreg never downloads; fetch the file yourself",
}
# What opreg has under another name.
_ELSEWHERE = {
    "opreg.gluon.metric": "opreg.metric",
    "opreg.nd.from_dlpack": "opreg.np.from_dlpack, which takes the other library's array",
    **{f"opreg.nd.{name}": "opreg.nd" for name in ("ndarray", "op")},
    **{f"opreg.gluon.{name}": "opreg.gluon" for name in ("block", "parameter", "trainer")},
    **{f"opreg.gluon.data.{x}": "opreg.gluon.data" for x in ("dataloader", "dataset", "sampler")},
    **{f"opreg.random.{x}": f"opreg.nd.random.{x}" for x in ("exponential", "multinomial")},
    **{f"NDArray.{name}": f"opreg.nd.{name}" for name in _ONLY_FUNCTIONS},
    "Optimizer.create_optimizer": "opreg.optimizer.create",
    "Optimizer.register": "opreg.optimizer.register",
    "Trainer._optimizer": "the property `optimizer`",
}


def missing(owner: str, name: str, home: str = "") -> AttributeError:
    """Return the error for an attribute that `owner` lacks, with advice if MXNet has it."""
    return AttributeError(f"{owner} has no attribute {name!r}{advice(name, home)}")


def advice(name: str, home: str = "") -> str:
    """Return the end of a message about `name` in a module or class, or nothing if unknown."""
    path = f"{home}.{name}"
    if path in _ELSEWHERE:
        return f"; use {_ELSEWHERE[path]}"
    found = _ADVICE.get(path) or _ADVICE.get(name)
    return f"; this part of MXNet is not in opreg: {found}" if found else ""


def module_getattr(module: str) -> Callable[[str], NoReturn]:
    """Return a module's `__getattr__`. Hide it from type checkers, or they accept any name."""

    def refuse(name: str) -> NoReturn:
        raise missing(f"module {module!r}", name, module)

    return refuse


class Attribute:
    """Says what to use instead of a method. A `__getattr__` would slow every other attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._home = name, owner.__name__

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise missing(f"{owner.__name__!r} object", self._name, self._home)


def require_dense(subject: str, argument: str, value: object) -> None:
    """Refuse an argument that asks for sparse storage."""
    if value not in (None, False, "default"):
        raise ArgumentError(
            f"{subject and f'{subject}: '}{argument}={value!r} asks for sparse storage, which is "
            "not in opreg; leave it out, since arrays and gradients are always dense"
        )


def warn_of_dense(subject: str, argument: str, value: object) -> None:
    """Like `require_dense`, where a dense gradient serves as well."""
    try:
        require_dense(subject, argument, value)
    except ArgumentError as error:
        warn(str(error))


class _Finder:
    """Gives imports the same advice. It is asked last, so only about what does not exist."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        package, _, last = name.rpartition(".")
        hint = name.startswith("opreg.") and advice(last, package)
        # importlib.util.find_spec() only asks whether a module exists, and must get None.
        if hint and sys._getframe(2).f_globals.get("__name__") != "importlib.util":
            # With name=, `from opreg import kv` would replace the message with Python's own.
            raise ModuleNotFoundError(f"No module named {name!r}{hint}")


sys.meta_path.append(_Finder())
