"""The classes and functions that a pickle may name. None is imported or called."""

import re

import torch

from compat._checkpoint.files.limits import Refusal
from compat._checkpoint.files.regions import DTYPES

TORCH_DTYPES = {str(dtype): dtype for dtype in (*DTYPES.values(), torch.complex128)}
_ALL_DTYPES = {str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)}
_STORAGE_DTYPES = {
    f"torch.{kind}Storage": DTYPES[name]
    for kind, name in {
        "Double": "F64",
        "Float": "F32",
        "Half": "F16",
        "BFloat16": "BF16",
        "ComplexFloat": "C64",
        "Long": "I64",
        "Int": "I32",
        "Short": "I16",
        "Char": "I8",
        "Byte": "U8",
        "Bool": "BOOL",
        "storage.Untyped": "U8",
    }.items()
} | {"torch.ComplexDoubleStorage": torch.complex128}
OWN_WEIGHT = "compat._backends.quantized.weight.unpickle"
_TE = r"transformer_engine\.pytorch\.(\w+\.)+"
_PATTERNS = (
    # Python's own data
    r"builtins\.(dict|list|tuple|set|frozenset|bytes|bytearray|int|float|complex|slice|range)",
    r"builtins\.(str|bool|type)|typing\.\w+|_?operator\.getitem",  # in annotations
    r"builtins\.getattr",  # stands for a longer name, which must be allowed in turn
    r"collections\.(OrderedDict|defaultdict|Counter|deque)",
    r"_codecs\.encode|_io\.BytesIO|argparse\.Namespace|types\.SimpleNamespace",
    r"pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path",
    r"numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))",
    # torch
    r"torch\.(Size|device|Tensor|nn\.parameter\.Parameter|torch_version\.TorchVersion)",
    r"torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|wrapper_subclass)",
    r"torch\.(_tensor\._rebuild_from_type_v2|storage\._load_from_bytes|serialization\._get_layout)",
    r"torch\.distributed\.checkpoint\.((metadata|planner)\.\w+|filesystem\._StorageInfo)",
    r"torch\.(_utils\._rebuild_qtensor|QU?Int\w+Storage|per_(tensor|channel)_\w+)",  # see dtype_of
    re.escape(OWN_WEIGHT),
    # Lightning's hyperparameters
    r"omegaconf\.(base|dictconfig|listconfig|tupleconfig|nodes)\.\w+",
    r"(lightning|lightning_fabric|pytorch_lightning)\.[\w.]+\.AttributeDict",
    # Transformer Engine, from both vendors
    r"transformer_engine\.common\.recipe\.[\w.]+",
    rf"(transformer_engine_(torch|extensions)\.|{_TE})(DType|Float8BlockScaleTensorFormat)(\.\w+)?",
    rf"{_TE}\w+(Quantizer|Tensor|TensorBase|TensorStorage|QuantizerRole)",
    rf"{_TE}_make_(\w+_)?in_reduce_ex",
    r"megatron\.core\.[\w.]*transformer_engine\.TEDelayedScaling",
)
_ALLOWED = re.compile("|".join(_PATTERNS), re.ASCII)


def is_allowed(name: str) -> bool:
    return name in _ALL_DTYPES or name in _STORAGE_DTYPES or bool(_ALLOWED.fullmatch(name))


def dtype_of(name: str) -> torch.dtype:
    """The dtype of a tensor, from the name that a pickle gives for it or for its storage."""
    if dtype := TORCH_DTYPES.get(name) or _STORAGE_DTYPES.get(name):
        return dtype
    if not (name in _ALL_DTYPES or name.endswith("Storage")):
        raise TypeError("a tensor has no dtype")
    raise Refusal(
        f"holds a tensor of {name}, a dtype that is not read. Load it with torch, and save that "
        "tensor dequantized or as bytes."
    )
