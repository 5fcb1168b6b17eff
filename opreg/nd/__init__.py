"""MXNet's `nd` functions, and the neural-network ops under their plain names.

MXNet's functions also take `out=` and `name=`. An argument that is not supported is an error.
"""

# isort: skip_file
import typing as _typing

from opreg import _absent
from opreg._storage import load as load, save as save
from opreg.core.array import NDArray as NDArray
from opreg.graph.cached_op import CachedOp as CachedOp
from opreg.nd import contrib as contrib, linalg as linalg, random as random
from opreg.nd._creation import (
    arange as arange,
    array as array,
    empty as empty,
    eye as eye,
    from_numpy as from_numpy,
    full as full,
    linspace as linspace,
    ones as ones,
    ones_like as ones_like,
    shape_array as shape_array,
    size_array as size_array,
    waitall as waitall,
    zeros as zeros,
    zeros_like as zeros_like,
)
from opreg.nd._elementwise import (
    BlockGrad as BlockGrad,
    Cast as Cast,
    ElementWiseSum as ElementWiseSum,
    abs as abs,
    add as add,
    add_n as add_n,
    arccos as arccos,
    arccosh as arccosh,
    arcsin as arcsin,
    arcsinh as arcsinh,
    arctan as arctan,
    arctanh as arctanh,
    broadcast_add as broadcast_add,
    broadcast_div as broadcast_div,
    broadcast_equal as broadcast_equal,
    broadcast_greater as broadcast_greater,
    broadcast_greater_equal as broadcast_greater_equal,
    broadcast_hypot as broadcast_hypot,
    broadcast_lesser as broadcast_lesser,
    broadcast_lesser_equal as broadcast_lesser_equal,
    broadcast_logical_and as broadcast_logical_and,
    broadcast_logical_or as broadcast_logical_or,
    broadcast_logical_xor as broadcast_logical_xor,
    broadcast_maximum as broadcast_maximum,
    broadcast_minimum as broadcast_minimum,
    broadcast_minus as broadcast_minus,
    broadcast_mod as broadcast_mod,
    broadcast_mul as broadcast_mul,
    broadcast_not_equal as broadcast_not_equal,
    broadcast_plus as broadcast_plus,
    broadcast_power as broadcast_power,
    broadcast_sub as broadcast_sub,
    cast as cast,
    cbrt as cbrt,
    ceil as ceil,
    clip as clip,
    cos as cos,
    cosh as cosh,
    degrees as degrees,
    divide as divide,
    elemwise_add as elemwise_add,
    elemwise_div as elemwise_div,
    elemwise_mul as elemwise_mul,
    elemwise_sub as elemwise_sub,
    equal as equal,
    erf as erf,
    erfinv as erfinv,
    exp as exp,
    expm1 as expm1,
    fix as fix,
    floor as floor,
    gamma as gamma,
    gammaln as gammaln,
    greater as greater,
    greater_equal as greater_equal,
    hypot as hypot,
    identity as identity,
    lesser as lesser,
    lesser_equal as lesser_equal,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    modulo as modulo,
    multiply as multiply,
    negative as negative,
    not_equal as not_equal,
    power as power,
    radians as radians,
    rcbrt as rcbrt,
    reciprocal as reciprocal,
    relu as relu,
    rint as rint,
    round as round,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sign as sign,
    sin as sin,
    sinh as sinh,
    smooth_l1 as smooth_l1,
    sqrt as sqrt,
    square as square,
    stop_gradient as stop_gradient,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    true_divide as true_divide,
    trunc as trunc,
    where as where,
)
from opreg.nd._histogram import histogram as histogram
from opreg.nd._indexing import (
    SequenceLast as SequenceLast,
    SequenceMask as SequenceMask,
    SequenceReverse as SequenceReverse,
    batch_take as batch_take,
    gather_nd as gather_nd,
    one_hot as one_hot,
    pick as pick,
    ravel_multi_index as ravel_multi_index,
    scatter_nd as scatter_nd,
    take as take,
    unravel_index as unravel_index,
)
from opreg.nd._layers import (
    Activation as Activation,
    BatchNorm as BatchNorm,
    Convolution as Convolution,
    Deconvolution as Deconvolution,
    Dropout as Dropout,
    Embedding as Embedding,
    FullyConnected as FullyConnected,
    GroupNorm as GroupNorm,
    InstanceNorm as InstanceNorm,
    L2Normalization as L2Normalization,
    LRN as LRN,
    LayerNorm as LayerNorm,
    LeakyReLU as LeakyReLU,
    Pooling as Pooling,
    hard_sigmoid as hard_sigmoid,
    log_softmax as log_softmax,
    softmax as softmax,
    softmax_cross_entropy as softmax_cross_entropy,
    softmin as softmin,
    softsign as softsign,
)
from opreg.nd._reductions import (
    argmax as argmax,
    argmax_channel as argmax_channel,
    argmin as argmin,
    argsort as argsort,
    batch_dot as batch_dot,
    cumsum as cumsum,
    dot as dot,
    max as max,
    max_axis as max_axis,
    mean as mean,
    min as min,
    min_axis as min_axis,
    moments as moments,
    nanprod as nanprod,
    nansum as nansum,
    norm as norm,
    prod as prod,
    sort as sort,
    sum as sum,
    sum_axis as sum_axis,
    topk as topk,
)
from opreg.nd._resampling import (
    BilinearSampler as BilinearSampler,
    GridGenerator as GridGenerator,
    UpSampling as UpSampling,
)
from opreg.nd._shapes import (
    Concat as Concat,
    Flatten as Flatten,
    Pad as Pad,
    Reshape as Reshape,
    SliceChannel as SliceChannel,
    SwapAxis as SwapAxis,
    broadcast_axes as broadcast_axes,
    broadcast_axis as broadcast_axis,
    broadcast_like as broadcast_like,
    broadcast_to as broadcast_to,
    concat as concat,
    concatenate as concatenate,
    depth_to_space as depth_to_space,
    diag as diag,
    expand_dims as expand_dims,
    flatten as flatten,
    flip as flip,
    moveaxis as moveaxis,
    pad as pad,
    repeat as repeat,
    reshape as reshape,
    reshape_like as reshape_like,
    reverse as reverse,
    slice as slice,
    slice_axis as slice_axis,
    slice_like as slice_like,
    space_to_depth as space_to_depth,
    split as split,
    split_v2 as split_v2,
    squeeze as squeeze,
    stack as stack,
    swapaxes as swapaxes,
    tile as tile,
    transpose as transpose,
)
from opreg.nd.random import (
    normal as normal,
    random_exponential as random_exponential,
    shuffle as shuffle,
    uniform as uniform,
)
from opreg_ops.nn import (
    avg_pool as avg_pool,
    batch_norm as batch_norm,
    conv as conv,
    conv_transpose as conv_transpose,
    cross_entropy as cross_entropy,
    dropout as dropout,
    elu as elu,
    embedding as embedding,
    gelu as gelu,
    global_avg_pool as global_avg_pool,
    global_max_pool as global_max_pool,
    group_norm as group_norm,
    layer_norm as layer_norm,
    leaky_relu as leaky_relu,
    linear as linear,
    max_pool as max_pool,
    rms_norm as rms_norm,
    scaled_dot_product_attention as scaled_dot_product_attention,
    selu as selu,
    silu as silu,
    softplus as softplus,
)

choose_element_0index = pick
linalg_det = linalg.det
linalg_extractdiag = linalg.extractdiag
linalg_gelqf = linalg.gelqf
linalg_gemm = linalg.gemm
linalg_gemm2 = linalg.gemm2
linalg_inverse = linalg.inverse
linalg_makediag = linalg.makediag
linalg_potrf = linalg.potrf
linalg_potri = linalg.potri
linalg_slogdet = linalg.slogdet
linalg_sumlogdiag = linalg.sumlogdiag
linalg_syevd = linalg.syevd
linalg_syrk = linalg.syrk
linalg_trmm = linalg.trmm
linalg_trsm = linalg.trsm
random_gamma = random.gamma
random_normal = random.normal
random_poisson = random.poisson
random_randint = random.randint
random_uniform = random.uniform
sample_multinomial = random.multinomial

# Type checkers take the exports from the `x as x` above, and would read this list as empty.
if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    __getattr__ = _absent.module_getattr(__name__)
