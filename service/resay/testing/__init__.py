"""A scripted provider for tests: a real HTTP server that speaks all four APIs, with no model."""

from resay.testing.provider import ScriptedProvider
from resay.testing.script import Asked, Drop, Events, Http, Say, default_script

__all__ = ["Asked", "Drop", "Events", "Http", "Say", "ScriptedProvider", "default_script"]
