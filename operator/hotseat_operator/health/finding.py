"""What can be wrong with a GPU: how grave each thing is, and what a person should do about it."""

import enum
from dataclasses import dataclass


class Severity(enum.IntEnum):
    WARNING = 1
    # A starting finding is normal after a boot or a reset, and turns soft if it lasts.
    STARTING = 2
    # A soft finding becomes a fault once several probes in a row agree.
    SOFT = 3
    # A hard finding is a fault at once, and stays one until the GPU is reset.
    HARD = 4


@dataclass(frozen=True)
class Finding:
    severity: Severity
    reason: str
    message: str

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.reason]

    @property
    def bars_new_replicas(self) -> bool:
        """True if one probe is enough to keep new replicas away. A sensor's error may be a passing glitch."""
        return self.reason in ("FabricNotJoined", "FabricError", "UncorrectedECC", "ComputeProhibited")


# The driver asks for a reset until it has had one, so the end of this finding shows that there was one.
RESET_REQUIRED = "ResetRequired"
_RESET = "Reset the GPU (nvidia-smi -r -i ID) or reboot the node."
_WORN_OUT = "Its memory is worn out. Run NVIDIA's field diagnostic, and replace the card."
_DEFAULT_MODE = "Set the default compute mode: nvidia-smi -c DEFAULT -i ID."
_COOLING = "Check the node's cooling and power supply."
_REMEDIES = {
    "Lost": "Reboot the node. If it recurs, check the card's seating, power and cooling, or replace it.",
    RESET_REQUIRED: f"{_RESET} If the driver asks for a reboot, a reset is not enough.",
    "RemapFailed": _WORN_OUT,
    "MemoryFailed": _WORN_OUT,
    "UncorrectedECC": f"{_RESET} If the errors come back, run NVIDIA's field diagnostic.",
    "FabricNotJoined": (
        "This is normal for a short while after a boot or a reset. If it lasts, check that "
        "nvidia-fabricmanager runs on the node, and that its version is the driver's."
    ),
    "FabricError": (
        "Read Fabric Manager's log. Stop nvidia-fabricmanager, reset the GPUs (nvidia-smi -r) and start it "
        "again, or reboot the node."
    ),
    "ComputeProhibited": _DEFAULT_MODE,
    "Xid": f"Save the output of nvidia-bug-report.sh. {_RESET}",
    "SensorError": _RESET,
    "RepairPending": f"{_RESET} That completes the repair.",
    "Missing": "Reboot the node. If the card was taken out for good, delete its SharedGPU.",
    "MIGEnabled": "Hotseat uses only whole GPUs. Turn MIG off, or leave this one cordoned.",
    "MinorSensorError": "Nothing to do, unless the GPU runs hot or fails.",
    "Throttled": _COOLING,
    "Overheated": _COOLING,
    "FabricDegraded": "Models on several GPUs may be slow. If it lasts, read Fabric Manager's log.",
    "ExclusiveProcess": f"Models cannot take turns on it. {_DEFAULT_MODE}",
    "ManyRetiredPages": "Run NVIDIA's field diagnostic, and plan to replace the card.",
    "InfoROMCorrupted": "It may go on working. Ask the vendor to reflash or replace it.",
    "MinorXid": "Nothing to do, unless it recurs. NVIDIA's Xid catalogue explains the number.",
}
