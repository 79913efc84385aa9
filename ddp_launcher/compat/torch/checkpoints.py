"""Recognising a training checkpoint by the layout of `torch.save`'s files, without unpickling it."""

import contextlib
import zipfile

_MOST_BYTES = 16 << 20  # the tensors are in other entries, so a checkpoint's pickle is much smaller


def holds_optimizer_state(path: str) -> bool:
    """This tells a checkpoint from a data set or a pretrained model's weights."""
    with contextlib.suppress(Exception), open(path, "rb") as file:  # another job may be writing it just now
        if file.read(2) == b"PK":
            with zipfile.ZipFile(file) as archive:
                first = archive.infolist()[0]
                is_small_pickle = first.filename.endswith("/data.pkl") and first.file_size <= _MOST_BYTES
                return is_small_pickle and b"param_groups" in archive.read(first)
    return False
