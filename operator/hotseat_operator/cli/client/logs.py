"""`hotseat logs`."""

import sys
from contextlib import AbstractAsyncContextManager

from hotseat_operator.cli.client.targets import Target


async def show_logs(
    chosen: AbstractAsyncContextManager[Target], name: str, namespace: str | None, *, follow: bool
) -> None:
    async with chosen as target:
        async for lines in target.logs(name, namespace, follow):
            sys.stdout.buffer.write(lines)
            sys.stdout.buffer.flush()
