"""Runs every parser over any text that a person may have saved or pasted."""

import codecs
import re

from hotseat_operator.health.formats import lines
from hotseat_operator.health.formats.report import parse_query, parse_xml
from hotseat_operator.health.formats.rows import parse_csv
from hotseat_operator.health.formats.table import parse_table
from hotseat_operator.health.reading import Sighting, merged

CUT_SHORT = "a lost GPU made nvidia-smi stop, so the other GPUs were not seen"
# This matches a terminal's colour codes, the `>` of a quotation, Markdown's marks, and invisible characters.
_DECORATION = re.compile(
    r"\x1b\[[0-9;?]{0,20}[A-Za-z]|^[ \t]{0,20}(?:> ?)+|\\(?=[|!\[\]_])|[\ufeff\u200b]|\*\*", re.M
)
# This matches a process's name in each format. Names are removed, because a process can call itself anything,
# even one of nvidia-smi's errors.
_PROCESS_NAME = re.compile(
    r"<process_name>[^<]*|^ {0,40}Name {0,80}: .*|\| +\d+ +(?:\S+ +){1,3}(?:[CGMO]\+?){1,3} [^|\n]*",
    re.MULTILINE,
)


def decode(content: bytes) -> str:
    """Decodes UTF-8, or the UTF-16 that PowerShell saves. Only ASCII matters, so bad bytes are replaced."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    return content.replace(b"\0", b"").decode(errors="replace")


def parse(text: str) -> Sighting | None:
    """Returns all that the text says, or None if it is neither nvidia-smi's output nor a kernel log."""
    text = _DECORATION.sub("", "\n".join(text.splitlines()).replace("\xa0", " "))
    text = _PROCESS_NAME.sub(" ", text)
    lost = lines.parse_lost(text)
    skipped = {gpu.index for gpu in lost if gpu.index is not None}
    # Formats that print a GPU's index go first, so that it wins over an index that is only implied.
    seen = [*parse_table(text), *lines.parse_listing(text), *parse_csv(text, skipped)]
    seen += [*parse_xml(text, skipped), *parse_query(text, skipped)]
    gpus = merged([*seen, *lost, *lines.parse_notices(text)])
    node_fault = lines.parse_node_fault(text) or (CUT_SHORT if lost and not seen else None)
    if not gpus and not node_fault and not lines.is_kernel_log(text):
        return None
    in_order = sorted(gpus, key=lambda gpu: (gpu.index is None, gpu.index or 0, gpu.bus_id or ""))
    return Sighting(tuple(in_order), node_fault, whole="</nvidia_smi_log>" in text and not node_fault)
