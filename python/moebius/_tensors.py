"""Gathers a trainer's tensors into an update's buckets, to be read through DLPack."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from moebius import _core

DLPACK_CUDA = (2, 13)  # a card's own memory, and managed memory
LEGACY_DEFAULT_STREAM = 1  # on which the engine reads
STAGING_BYTES = 256 << 20

Named = Mapping[str, Any] | Iterable[tuple[str, Any]]


def gather(named: Named, update: _core.Update) -> Iterator[None]:
    """Yields whenever the bucket must be written before `named` is asked for more."""
    pairs = named.items() if isinstance(named, Mapping) else named
    if exist_at_once(pairs):
        for pair in pairs:
            update.borrow(*export(pair))
        return
    # A loop over `pairs` itself would keep each tensor alive while the next is made.
    for has_room in map(lambda pair: update.stage(*export(pair)), pairs):  # noqa: C417
        if not has_room:
            yield


def exist_at_once(pairs: Iterable[object]) -> bool:
    """If not, a tensor may be freed or written over as soon as the next is asked for."""
    torch = sys.modules.get("torch")
    if torch is not None and getattr(pairs, "gi_code", None) is torch.nn.Module.named_parameters.__code__:
        return True
    return isinstance(pairs, Collection)


def export(pair: object) -> tuple[str, object]:
    """Copies only a tensor that is not contiguous."""
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError("weights must be a folder, or tensors with their names, as from model.named_parameters()")
    name, tensor = pair
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return name, export_array(tensor)
    if hasattr(tensor, "full_tensor"):
        raise TypeError(f"tensor {name} is sharded: pass its full_tensor()")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"tensor {name} is sparse or on the meta device: pass a dense one that has values")
    dense = tensor.detach().resolve_neg().contiguous()
    if dense.is_cuda:
        torch.cuda.synchronize(dense.device)  # any of its streams may still be writing it
    return name, torch.utils.dlpack.to_dlpack(dense)


def export_array(array: Any) -> object:
    if hasattr(array, "flags") and not array.flags.c_contiguous:
        array = array.copy(order="C")
    if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in DLPACK_CUDA:
        return array.__dlpack__(stream=LEGACY_DEFAULT_STREAM)  # which its producer then orders after its own work
    return array
