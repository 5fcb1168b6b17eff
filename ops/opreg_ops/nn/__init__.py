"""Neural-network ops. Images are channels first, and half precision is computed in float32."""

from opreg_ops.nn.activations import elu, gelu, leaky_relu, relu, selu, sigmoid, silu, softplus
from opreg_ops.nn.attention import scaled_dot_product_attention
from opreg_ops.nn.classification import cross_entropy, log_softmax, softmax
from opreg_ops.nn.convolution import conv, conv_transpose
from opreg_ops.nn.layers import dropout, embedding, linear
from opreg_ops.nn.normalization import batch_norm, group_norm, layer_norm, rms_norm
from opreg_ops.nn.pooling import avg_pool, global_avg_pool, global_max_pool, max_pool

__all__ = [
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "group_norm",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
