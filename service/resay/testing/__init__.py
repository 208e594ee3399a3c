"""A scripted provider for tests: a real HTTP server that speaks each API, with no model."""

from typing import TYPE_CHECKING

from resay.core import lazy

if TYPE_CHECKING:
    from resay.testing.provider import ScriptedProvider
    from resay.testing.script import Asked, Drop, Events, Http, Say, default_script
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "resay.testing.provider": "ScriptedProvider",
            "resay.testing.script": "Asked Drop Events Http Say default_script",
        },
    )

__all__ = ["Asked", "Drop", "Events", "Http", "Say", "ScriptedProvider", "default_script"]
