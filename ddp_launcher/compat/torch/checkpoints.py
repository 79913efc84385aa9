"""Reading the layout of `torch.save`'s files, without unpickling them. Another job may be writing one just now."""

import contextlib
import zipfile

_MOST_BYTES = 16 << 20  # the tensors are in other entries, so a checkpoint's pickle is much smaller


def holds_optimizer_state(path: str) -> bool:
    """This tells a checkpoint from a data set or a pretrained model's weights."""
    with contextlib.suppress(Exception), _open_archive(path) as archive:
        pickled = archive.infolist()[0]
        return pickled.file_size <= _MOST_BYTES and b"param_groups" in archive.read(pickled)
    return False


def entry_checksums(path: str) -> list[tuple[str, int]]:
    """These cover the whole content, and cost no reading of tensors. Empty if the file has none."""
    with contextlib.suppress(Exception), _open_archive(path) as archive:
        if archive.infolist()[0].CRC:  # `set_crc32_options(False)` leaves them all zero
            # Each entry's name begins with the name under which the file was saved, often a temporary one.
            return [(entry.filename.partition("/")[2], entry.CRC) for entry in archive.infolist()]
    return []


def _open_archive(path: str) -> zipfile.ZipFile:
    with open(path, "rb") as file:
        if b"/data.pkl" not in file.read(512):  # the first entry's name. The index of another zip file may be huge.
            raise ValueError("not saved by torch")
    return zipfile.ZipFile(path)
