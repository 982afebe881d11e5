"""Tunery from Python. Start with `tunery.Client()`; code that runs inside a job uses `tunery.job`."""

# Nothing is imported until it is used: inside a job the client's dependencies may be absent.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from tunery import config as config
    from tunery import params as params
    from tunery import types as types
    from tunery._client import Client as Client
    from tunery._curves import Curves as Curves
    from tunery._job_handle import Job as Job
    from tunery._paging import Pager as Pager
    from tunery._stream import StreamEvent as StreamEvent
    from tunery._sync.names import workspace_name as workspace_name
    from tunery._sync.pull import Pull as Pull
    from tunery._sync.push import Push as Push
    from tunery._sync.tree import Diff as Diff
    from tunery.errors import *  # noqa: F403
else:
    _MODULES = ("config", "errors", "params", "types")
    _HOMES = {
        "Client": "_client",
        "Curves": "_curves",
        "Diff": "_sync.tree",
        "Job": "_job_handle",
        "Pager": "_paging",
        "Pull": "_sync.pull",
        "Push": "_sync.push",
        "StreamEvent": "_stream",
        "workspace_name": "_sync.names",
    }

    def __getattr__(name):
        from importlib import import_module

        if name in _MODULES:
            return import_module(f"tunery.{name}")
        if name in _HOMES or (name[:1].isupper() and name in import_module("tunery.errors").__all__):
            return getattr(import_module(f"tunery.{_HOMES.get(name, 'errors')}"), name)
        raise AttributeError(f"module 'tunery' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *_MODULES, *_HOMES, *__getattr__("errors").__all__})
