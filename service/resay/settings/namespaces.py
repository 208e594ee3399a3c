"""Reads and checks the settings of namespaces."""

from resay.errors import ConfigError
from resay.settings.checks import build_each, check_patterns, check_rules
from resay.settings.schema import Namespace

_MOST_QUEUES = 1000  # each takes one of a connection's 2,047 channels


def read_namespaces(configured: object, providers: int) -> dict[str, Namespace]:
    namespaces = build_each(Namespace, configured, "namespaces")
    if len(namespaces) * (2 * providers) > _MOST_QUEUES:
        most = _MOST_QUEUES // (2 * providers)
        raise ConfigError(f"namespaces has too many, since each has queues; name up to {most}")
    for name, namespace in namespaces.items():
        if not 0 < len(name) <= 128:
            raise ConfigError(f"A namespace is named {name[:40]!r}; use 1 to 128 characters")
        check_patterns(f"namespaces.{name}.models", namespace.models)
        check_rules(f"namespaces.{name}.", namespace.ignore_fields, namespace.ignore_text)
    return namespaces
