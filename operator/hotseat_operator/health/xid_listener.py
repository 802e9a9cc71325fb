"""A child process that prints each Xid of the named GPUs, as "UUID XID".

It is a process of its own because an NVML call can hang or crash. It opens only the named GPUs, because an
open GPU cannot be reset. It ends with its parent, whose pipe is its standard input.
"""

import select
import sys

import pynvml

_WAIT_MILLISECONDS = 1000


def listen(uuids: list[str]) -> None:
    pynvml.nvmlInit()
    events = pynvml.nvmlEventSetCreate()
    # The UUIDs are recorded now, because a GPU that has fallen off the bus no longer gives its own.
    names = {}
    for uuid in uuids:
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
            names[bytes(handle)] = uuid
        except pynvml.NVMLError as error:
            print(f"no Xids from {uuid}: {error}", flush=True)
    while names and not select.select([sys.stdin], [], [], 0)[0]:
        try:
            event = pynvml.nvmlEventSetWait_v2(events, _WAIT_MILLISECONDS)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                raise
        else:
            if source := names.get(bytes(event.device)):
                print(source, event.eventData, flush=True)


if __name__ == "__main__":
    try:
        listen(sys.argv[1:])
    except pynvml.NVMLError as error:
        sys.exit(f"no Xids from NVML: {error}")
