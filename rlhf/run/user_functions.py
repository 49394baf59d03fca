"""Calling a user's function, which names the arguments that it wants, and may be async."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rlhf.messages import UserError


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as a client's connections belong to the loop that opened them."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:  # a task's sys.exit stops the loop, and must still reach whoever awaits it
            with suppress(SystemExit):
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


async def awaited(results: list[Any]) -> list[Any]:
    tasks = [asyncio.ensure_future(x) if inspect.isawaitable(x) else x for x in results]
    await asyncio.gather(*filter(asyncio.isfuture, tasks))
    return [x.result() if asyncio.isfuture(x) else x for x in tasks]


def call_each(
    fn: Callable[..., Any], offers: list[dict[str, Any]], called: str, form: str
) -> list[Any]:
    """One call for each offer, with the arguments that `fn` names. Async calls run side by side."""
    signature, results = inspect.signature(fn), []
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    try:
        for offer in offers:
            given = {k: x for k, x in offer.items() if takes_all or k in signature.parameters}
            try:
                signature.bind(**given)
            except TypeError as error:
                raise UserError(
                    f"cannot call {called}: {error}. Write it as {form}, and name only columns "
                    "that the rows have."
                ) from None
            results.append(fn(**given))
        if any(map(inspect.isawaitable, results)):
            return asyncio.run_coroutine_threadsafe(awaited(results), event_loop()).result()
        return results
    except SystemExit as error:  # which could end the run as a success, with nothing saved
        raise UserError(
            f"{called} called sys.exit({error.code!r}). Let it return, or raise an error."
        ) from error
