"""A transformer over any sequence, and its decoding loop. Nothing here knows of images."""

from .attention import Memory, SelfAttention, TokenInfo, Trace
from .decoding import Sampling, SequenceDecoder, checked_seed, decode, sample
from .functional import as_matrix
from .kernels import attention_and_weights, dense_attention
from .patterns import Layout, Pattern, Window, rows
from .primitives import Norm, TransformerConfig, dropout, in_float32, linear, sinusoids, split_keys
from .transformer import Layer, LayerCache, Transformer

__all__ = ["Layer", "LayerCache", "Layout", "Memory", "Norm", "Pattern", "Sampling", "SelfAttention", "SequenceDecoder"]
__all__ += ["TokenInfo", "Trace", "Transformer", "TransformerConfig", "Window", "as_matrix", "attention_and_weights"]
__all__ += ["checked_seed", "decode", "dense_attention", "dropout", "in_float32", "linear", "rows", "sample"]
__all__ += ["sinusoids", "split_keys"]
