"""Two random 8B models under `hotseat up`: the switch, a killed worker, and throughput."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_serving import swap, throughput
from benchmarks.gpu_serving.model import write_model
from benchmarks.gpu_serving.plan import plan_for
from benchmarks.gpu_serving.report import Report
from hotseat_operator.local.errors import CannotStart

BENCHMARKS = {"swap": swap.measure, "throughput": throughput.measure}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_serving", description=__doc__)
    parser.add_argument("only", nargs="?", choices=BENCHMARKS, help="default: both")
    parser.add_argument(
        "--device", choices=["cuda:0", "cpu"], default="cuda:0", help="CUDA_VISIBLE_DEVICES picks another GPU"
    )
    parser.add_argument("--quick", action="store_true", help="fewer rounds and loads")
    parser.add_argument("--layers", type=int, help="default: all, or as many as the GPU holds")
    parser.add_argument("--models", type=Path, help="keep the random model in this folder, for another run")
    parser.add_argument("--json", type=Path, help="also write the figures to this file, as they come")
    given = parser.parse_args()
    if given.layers is not None and given.layers < 1:
        parser.error("--layers must be at least 1")
    try:
        plan = plan_for(given.device, quick=given.quick, layers=given.layers)
    except CannotStart as error:
        parser.error(str(error))

    report = Report(given.json)
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(given.models or Path(scratch), plan.spec)
        report.note(layers=len(plan.spec.layers), weightBytes=plan.footprint.weights)
        for name in [given.only] if given.only else BENCHMARKS:
            with report.step(name):
                BENCHMARKS[name](plan, model, report)
    print(report.table())
    sys.exit("\n".join(report.failures) or None)


if __name__ == "__main__":
    main()
