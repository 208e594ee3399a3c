"""The fork server imports this, and nothing else does."""

from tests.support import preloaded

preloaded.load()
