"""One result of `hotseat doctor`. A cluster's checks and one machine's have the same shape."""

from typing import Literal

from hotseat_operator.api.fields import Observed


class Check(Observed):
    name: str
    result: Literal["ok", "warning", "failed"]
    message: str
    """What was found and, unless all is well, what to change."""

    @classmethod
    def ok(cls, name: str, message: str) -> "Check":
        return cls(name=name, result="ok", message=message)

    @classmethod
    def warning(cls, name: str, message: str) -> "Check":
        return cls(name=name, result="warning", message=message)

    @classmethod
    def failed(cls, name: str, message: str) -> "Check":
        return cls(name=name, result="failed", message=message)


# The oldest driver that supports each major version of CUDA.
FIRST_DRIVER = {12: 525, 13: 580}


def driver_check(where: str, version: str, cuda: int, needed_by: str) -> Check:
    major, least = version.partition(".")[0], FIRST_DRIVER.get(cuda, 0)
    if not major.isdecimal():
        return Check.warning(
            "driver", f"{where} gives no version for its driver. It must be {least} or later."
        )
    if int(major) >= least:
        return Check.ok("driver", f"{where} has driver {version}")
    need = f"{needed_by} CUDA {cuda} needs {least} or later"
    return Check.failed("driver", f"{where} has driver {version}, and {need}. Upgrade the driver.")
