"""One event loop for all async reward functions. It lasts, because clients that they keep are bound to it."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any

from coati.distributed.workers import Pending

_starting = threading.Lock()  # or tools that are first called at the same moment would each start a loop


def in_background(function: Callable[[], Awaitable[Any]]) -> Pending[Any]:
    async def call() -> Any:
        return await function()

    with _starting:
        loop = _loop()
    future = asyncio.run_coroutine_threadsafe(call(), loop)

    def result() -> Any:
        try:
            return future.result()
        finally:
            future.cancel()  # if the wait was cut short

    return result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # these stop a loop, but reach the task's caller too
                loop.run_forever()

    threading.Thread(target=run, name="coati-rewards", daemon=True).start()
    return loop
