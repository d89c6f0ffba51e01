"""A run's TensorBoard events. They are kept in memory and written with each checkpoint, by the run's own thread."""

import io
import json
import struct
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import summary

from pgtorch._runtime.compiled import Array, kernel
from pgtorch._runtime.disk import append
from pgtorch.experiments.settings import Settings

#: The tag of each column of metrics.csv.
TAGS = {
    "objective": "objective/exact",
    "estimate": "objective/sampled",
    "gap": "objective/gap",
    "average_value": "metrics/average_value",
    "average_reward": "metrics/average_reward",
    "entropy": "policy/entropy",
    "gradient_norm": "gradient/norm",
    "gradient_cosine": "gradient/cosine",
    "gradient_error": "gradient/error",
    "env_steps": "sampling/env_steps",
    "cut_share": "sampling/cut_share",
    "behavior_kl": "sampling/behavior_kl",
    "critic_error": "critic/error",
    "kl": "ppo/kl",
    "clipped_share": "ppo/clipped_share",
}
#: Columns that are shown a second time. TensorBoard sorts tags with capitals first, so it and HParams open on these.
_FIRST = {"gap": "Progress/gap", "objective": "Progress/objective"}
_FIRST_WITH_NO_MODEL = {"estimate": "Progress/estimate"}
_PANELS = ("pictures/policy", "pictures/values", "pictures/distribution")
_LAYOUT = {
    "Training": {
        "Sampled and exact objective": ["Multiline", [TAGS["objective"], TAGS["estimate"]]],
        "Cosine between the sampled and the exact gradient": ["Multiline", [TAGS["gradient_cosine"]]],
        "Relative error of the sampled gradient": ["Multiline", [TAGS["gradient_error"]]],
    }
}


def png(picture: Array) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


@kernel
def _crc32c(content: Array) -> int:
    """TensorBoard's own is in Python, and takes longer over a picture than encoding it does."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= int(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ (crc & 1) * 0x82F63B78
    return crc ^ 0xFFFFFFFF


def _checked(content: bytes) -> bytes:
    """The content and its masked checksum. A record of an event file is its length and its event, each in this form."""
    crc = _crc32c(np.frombuffer(content, np.uint8))
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


class Dashboard:
    """One leg of a run, from `first_update` on. It tells TensorBoard to drop what earlier legs logged from there."""

    def __init__(self, folder: Path, settings: Settings, first_update: int, note: str) -> None:
        earlier = [path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*")]
        # Files are read in the order of their names, whatever the clock has done since the last leg.
        second = max([int(time.time()), *map(int, filter(str.isdigit, earlier))])
        self._path = folder / f"events.out.tfevents.{second}.pgtorch.{len(earlier):04}"
        self._pending = bytearray()
        self._add(first_update, file_version="brain.Event:2")
        self._add(first_update, session_log=SessionLog(status=SessionLog.START))
        values = vars(settings)  # a hyperparameter is a number or a short text
        values = values | {k: json.dumps(v, default=str)[:500] for k, v in values.items() if isinstance(v, dict)}
        start, self._end = _hparams(values)
        # Text is shown as Markdown, and indenting makes it code, whatever a user's map or path holds.
        lines = "\n".join(
            [*(f"{name} = {'default' if value is None else value}" for name, value in values.items()), note]
        ).splitlines()
        code = "\n".join(f"    {line}" for line in lines)
        for part in (start, summary.custom_scalars(_LAYOUT), summary.text("settings", code)):
            self._add(first_update, summary=part)

    def _add(self, update: int, **content: Any) -> None:
        event = Event(wall_time=time.time(), step=update, **content).SerializeToString()
        self._pending += _checked(struct.pack("<Q", len(event))) + _checked(event)

    def add_row(self, row: dict[str, Any]) -> None:
        tags = [(name, TAGS.get(name, f"method/{name}")) for name in row if name != "update"]
        tags += (_FIRST_WITH_NO_MODEL if row["objective"] is None else _FIRST).items()
        shown = [Summary.Value(tag=tag, simple_value=row[name]) for name, tag in tags if row.get(name) is not None]
        self._add(row["update"], summary=Summary(value=shown))

    def add_picture(self, update: int, picture: Array, panels: int) -> None:
        height = picture.shape[0]
        width = picture.shape[1] // panels
        for index, tag in enumerate(_PANELS[:panels]):
            content = png(picture[:, index * width : (index + 1) * width])
            image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=content)
            self._add(update, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def finish(self, update: int) -> None:
        self._add(update, summary=self._end)

    def flush(self) -> None:
        append(self._path, bytes(self._pending))
        self._pending.clear()


def _hparams(values: dict[str, Any]) -> tuple[Summary, Summary]:
    """A run's row of HParams, and the mark of its end. A column of mixed types cannot be sorted.

    No list of columns is written, as TensorBoard then works out which settings differ, and shows those first.
    """
    # TensorBoard keeps a run's first hyperparameters, and `updates` is the one that resuming can change.
    lasting = {name: value for name, value in values.items() if name != "updates"} | {"weights": str(values["weights"])}
    _, row, end = summary.hparams({name: value for name, value in lasting.items() if value is not None}, {})
    return row, end
