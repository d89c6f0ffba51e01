"""Nested state as one safetensors file: tensors as its entries, and all else as JSON in its metadata."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pgtorch._runtime.disk import latest
from pgtorch.errors import InputError

FORMAT = 1


def check_format(found: object, path: Path) -> None:
    if str(found) != str(FORMAT):
        raise InputError(f"{path} has format {found}, and this pgtorch reads format {FORMAT}. Upgrade pgtorch.")


def encode(state: dict[str, Any]) -> bytes:
    tensors: dict[str, Tensor] = {}

    def tree(value: Any, path: str) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            path += "'" * sum(name.rstrip("'") == path for name in tensors)
            tensors[path] = torch.as_tensor(value).detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor" if isinstance(value, Tensor) else "array": path}
        if isinstance(value, dict):
            return {"dict": [[tree(k, path), tree(v, f"{path}.{k}".lstrip("."))] for k, v in value.items()]}
        if isinstance(value, list | tuple):
            items = [tree(item, f"{path}.{i}") for i, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, str | int | float):
            return value
        raise InputError(
            f"state_dict may hold tensors, arrays, numbers and text, but {path} is {type(value).__name__}."
        )

    text = json.dumps(tree(state, ""))
    return safetensors.torch.save(tensors, {"format": str(FORMAT), "state": text, "sha256": _digest(text, tensors)})


def load(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(latest(path), "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        check_format(metadata["format"], path)
        cause = "" if metadata["sha256"] == _digest(metadata["state"], tensors) else "its checksum does not match"
    except (safetensors.SafetensorError, OSError, KeyError) as error:
        cause = str(error)
    if cause:
        raise InputError(
            f"{path} is damaged ({cause}). Nothing was changed; --config on the run's config.toml repeats it."
        )

    def value(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in ("tensor", "array"):
            return tensors[content] if kind == "tensor" else tensors[content].numpy()
        if kind == "dict":
            return {value(key): value(item) for key, item in content}
        return list(map(value, content)) if kind == "list" else tuple(map(value, content))

    state: dict[str, Any] = value(json.loads(metadata["state"]))
    return state


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
