"""The benchmarks' results, as text."""

from collections.abc import Mapping

import msgspec

from hotseat_operator.bench.serve import Latency, Served
from hotseat_operator.bench.spread import Spread
from hotseat_operator.bench.swap import Switches


def show_switches(result: Switches) -> None:
    rows = {"switch": result.switch_seconds}
    rows |= {f"  to {model}": times for model, times in result.by_model.items()}
    rows["no switch"] = result.warm_seconds
    _table("FIRST TOKEN, MS", Spread.__struct_fields__, rows)
    print(f"{result.switches} switches timed, {result.failures} failed")


def show_served(result: Served) -> None:
    rows = {
        "first token (TTFT)": result.ttft_seconds,
        "per later token (TPOT)": result.tpot_seconds,
        "between chunks (ITL)": result.itl_seconds,
        "end to end": result.e2e_seconds,
    }
    _table("LATENCY, MS", Latency.__struct_fields__, rows)
    unit = "output tokens" if result.counted_by_server else "chunks (the server counts no tokens)"
    print(f"{result.output_tokens} {unit}, {result.output_tokens_per_second:.1f} a second")
    if result.total_tokens_per_second is not None:
        print(f"{result.prompt_tokens} prompt tokens; {result.total_tokens_per_second:.1f} a second in all")
    done = f"{result.completed} requests completed in {result.seconds:.1f} s"
    print(f"{done}, {result.requests_per_second:.2f} a second; {result.failures} failed")


def _table(title: str, headers: tuple[str, ...], rows: Mapping[str, msgspec.Struct | None]) -> None:
    width = max(map(len, [title, *rows]))
    print(f"{title:<{width}}", *(f"{header.upper():>9}" for header in headers))
    for name, times in rows.items():
        cells = [f"{getattr(times, header) * 1e3:.1f}" if times else "-" for header in headers]
        print(f"{name:<{width}}", *(f"{cell:>9}" for cell in cells))
