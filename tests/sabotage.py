"""Faults for a real engine's workers, planned from outside while it runs.

A fault says `when`: in the spawner's "import", in the "probe" for GPUs, at a worker's "start", in its "read"
of the weights, in its "first steps", in a "step", at a layer of its "tower", in the "growth" of its
arena, or as it looks whether a step's "tokens" have arrived, which may be `late`.
standins/cuda_worker.py adds the places of a GPU's load.
A step may be narrowed to one that is `fed`, or has a request of this `seed`, a chunk at this
`position`, or at least these `tokens` or `drafts`; and a pooling model's to one `holding` this token.

It happens so many `times`, or always, and is a `sleep`, an `error`, a `segfault`, a `signal`, a wrong
`token`, `nan` logits, a lack of `room`, a CUDA error that will `poison` the context, or a `crawl` through so
many pages, ten a second. It strikes one `rank` (by default 0) or "all", of any `model` or of one with this in
its path. With `given`, it strikes only a worker that uses "triton", "llvm" or "p2p".
"""

import json
import os
import uuid
from pathlib import Path

SABOTEUR = Path(__file__).parent / "standins" / "saboteur"


class Sabotage:
    def __init__(self, folder):
        self._file = folder / "sabotage.json"
        path = [str(SABOTEUR), os.environ.get("PYTHONPATH")]
        self.environment = {"SABOTAGE": str(self._file), "PYTHONPATH": os.pathsep.join(filter(None, path))}
        self.plan()

    def plan(self, *faults):
        """Replaces the plan. Of the faults that are due, the first happens."""
        self._faults = [{"when": "step", "id": uuid.uuid4().hex} | fault for fault in faults]
        for fault in self._faults:
            self._file.with_name(fault["id"]).touch()
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(self._faults))
        draft.replace(self._file)

    @property
    def struck(self):
        """How often each fault has happened."""
        return [self._file.with_name(fault["id"]).stat().st_size for fault in self._faults]
