"""Which provider of the settings a program's call is for. No I/O."""

import zlib
from collections.abc import Iterator, Mapping

from msgspec.structs import replace
from yarl import URL

from resay.core.settings import BUILT_IN, Settings, endpoints_of, matches
from resay.gateway.run.calls import CachedRoute, plain
from resay.gateway.run.hosts import host_of
from resay.protocol.apis.base import Api

_MAKERS = {name: each["base_url"] for name, each in BUILT_IN.items()}


class Addresses:
    """Maps the URLs that a program calls to the providers in the settings.

    `in_variables` has the built-in providers whose base URL the environment gives. Unless the
    settings have an address for it, such a provider moves there, with its routing and its
    fallbacks. An address in the settings replaces only the maker's own.
    """

    def __init__(self, settings: Settings, in_variables: Mapping[str, str]) -> None:
        moved = {
            name: replace(settings.providers[name], base_url=url)
            for name, url in in_variables.items()
            if settings.providers[name].base_url == _MAKERS[name]
        }
        self.settings = replace(settings, providers=settings.providers | moved)
        self._usual = _MAKERS | dict(in_variables)
        # Each provider, with an address at which a program finds it.
        self._listed = [(name, each.base_url) for name, each in self.settings.providers.items()]
        self._listed += [(name, url) for name, url in _MAKERS.items() if name not in moved]

    def hosts(self) -> Iterator[str]:
        for provider in self.settings.providers.values():
            yield from (host_of(each.settings.base_url) for each in endpoints_of(provider))

    def provider_for(self, route: CachedRoute, model: str) -> str | None:
        """The provider at a route's address, if there is one.

        The API's default provider comes first, since it routes by the model's name itself.
        """
        found = [name for name, url in self._listed if route.is_at(url)]
        if route.api.cloud:
            found = [
                name for name in found if self.settings.providers[name].cloud == route.api.cloud
            ]
        if route.api.default_provider in found:
            return route.api.default_provider
        listing = (name for name in found if matches(model, self.settings.providers[name].models))
        return next(listing, next(iter(found), None))

    def provider_of_other_route(self, url: URL, likely: str) -> tuple[str, str] | None:
        """The provider that an uncached route belongs to, and the URL's path after its address."""
        listed = sorted(self._listed, key=lambda each: (each[0] != likely, -len(each[1])))
        found = ((name, _after(base, url)) for name, base in listed)
        return next(((name, rest) for name, rest in found if rest), None)

    def at_gateway(self, url: URL, api: Api) -> str:
        """The gateway's route for a URL. It is empty unless that is at its API's usual address."""
        if api.cloud:  # the gateway takes a cloud's paths as they are
            return url.raw_path
        provider = api.default_provider
        rest = _after(self._usual[provider], url) or _after(_MAKERS[provider], url)
        return "/v1" * (provider == "openai") + rest if rest else ""

    def names_of(self, route: CachedRoute) -> list[str]:
        """What a recording may call an address. The usual one has no name, so that it can move."""
        is_usual = not route.api.cloud and route.is_at(self._usual[route.api.default_provider])
        return [""] * is_usual + [route.base_url]

    def recorded_url(self, url: URL, provider: str) -> str:
        """An uncached route's URL in a recording. A usual address is written as the maker's."""
        rest = _after(self._usual[provider], url)
        return _MAKERS[provider] + rest if rest else plain(url)


def name_for(base_url: str) -> str:
    """The name, in stats and errors, of an address that no provider has."""
    name = base_url.removeprefix("https://")
    return name if len(name) <= 128 else f"{name[:110]} ({zlib.crc32(name.encode()):08x})"


def _after(base_url: str, url: URL) -> str | None:
    base, address = plain(URL(base_url)), plain(url)
    if not address.startswith(f"{base}/"):
        return None
    return address.removeprefix(base) + "/" * url.raw_path.endswith("/")
