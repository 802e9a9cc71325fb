"""The routes that tell who has used what. A limited key sees only its own usage."""

import math
import re
import time

import msgspec
from aiohttp import web

from hotseat_operator.api.views.usage import TRACE_PATH, USAGE_PATH, Arrival, Total, Totals, TracePage
from hotseat_operator.gateway.keys import CALLER, Caller
from hotseat_operator.gateway.record import Recorder
from hotseat_operator.gateway.stored.access import database_of
from hotseat_operator.store import usage
from hotseat_shared.http.refusal import Refusal

PAGE_ROWS = 2000
_DAY_SECONDS = 86400
_CURSOR = re.compile(r"(\d{1,12}\.\d{1,20})-([0-9a-f]{1,64})", re.ASCII)


def usage_routes(recorder: Recorder) -> list[web.RouteDef]:
    async def totals(request: web.Request) -> web.Response:
        caller, database, since = request[CALLER], database_of(request), _since(request)
        await recorder.flush()
        sums: dict[tuple[str, str], list[int]] = {}
        # Each day is a transaction of its own, so that none is long.
        while since <= time.time():
            day = await database.run(usage.totals, _owner_seen_by(caller), since, since + _DAY_SECONDS)
            for pair, counts in day.items():
                sums[pair] = list(map(sum, zip(counts, sums[pair], strict=True))) if pair in sums else counts
            since += _DAY_SECONDS
        seen = [Total(*pair, *counts) for pair, counts in sorted(sums.items()) if _reaches(caller, pair[1])]
        return _json(Totals(seen))

    async def trace(request: web.Request) -> web.Response:
        caller, database, after = request[CALLER], database_of(request), _after(request)
        await recorder.flush()
        rows = await database.run(usage.interactive, _owner_seen_by(caller), after, PAGE_ROWS)
        arrivals = [
            Arrival(row.time, row.model, row.prompt_tokens, row.output_tokens)
            for row in rows
            if _reaches(caller, row.model)
        ]
        return _json(
            TracePage(arrivals, f"{rows[-1].time!r}-{rows[-1].id}" if rows[PAGE_ROWS - 1 :] else None)
        )

    return [web.get(USAGE_PATH, totals), web.get(TRACE_PATH, trace)]


def _owner_seen_by(caller: Caller) -> str | None:
    return caller.name if caller.limited else None


def _reaches(caller: Caller, model: str) -> bool:
    """Another key of the same name may reach further."""
    return model.partition("/")[0] in caller.reach


def _since(request: web.Request) -> float:
    """The time from which the request asks. Nothing older than the retention is shown."""
    try:
        seconds = float(request.query.get("since", usage.KEPT_SECONDS))
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise Refusal(400, "since must be a number of seconds before now, like 86400", param="since")
    return time.time() - min(seconds, usage.KEPT_SECONDS)


def _after(request: web.Request) -> tuple[float, str]:
    if "after" not in request.query:
        return _since(request), ""
    if not (cursor := _CURSOR.fullmatch(request.query["after"])):
        raise Refusal(400, "after must be the value of `after` in the page before", param="after")
    return float(cursor[1]), cursor[2]


def _json(answer: msgspec.Struct) -> web.Response:
    return web.Response(body=msgspec.json.encode(answer), content_type="application/json")
