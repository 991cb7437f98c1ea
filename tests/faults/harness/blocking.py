"""An AsyncProducer behind Producer's interface, so that one workload drives both."""

import inspect
from contextlib import ExitStack, contextmanager

from anyio.from_thread import start_blocking_portal

from pgsluice import AsyncProducer


@contextmanager
def on_event_loops(count, url, **options):
    """Yields `count` views of one AsyncProducer. Each runs its calls on an event loop of its own."""
    with ExitStack() as cleanup:
        portals = [cleanup.enter_context(start_blocking_portal()) for _ in range(count)]
        producer = cleanup.enter_context(portals[0].wrap_async_context_manager(AsyncProducer(url, **options)))
        yield [_Blocking(portal, producer) for portal in portals]


class _Blocking:
    def __init__(self, portal, target):
        self._portal, self._target = portal, target

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if not callable(member):
            return _Blocking(self._portal, member)

        async def call(args, options):
            result = member(*args, **options)
            return await result if inspect.isawaitable(result) else result

        return lambda *args, **options: self._wrap(self._portal.call(call, args, options))

    def __enter__(self):
        self._block = self._portal.wrap_async_context_manager(self._target)
        return _Blocking(self._portal, self._block.__enter__())

    def __exit__(self, *error):
        return self._block.__exit__(*error)

    def _wrap(self, result):
        is_ours = any(hasattr(type(result), name) for name in ("wait", "__aenter__"))
        return _Blocking(self._portal, result) if is_ours else result
