"""Sends the model calls of a Python program's httpx and aiohttp clients to resay.

Many such clients use no proxy: one with its own transport, or one that was made before
`resay.cached()` began. Python loads this file from PYTHONPATH, in an interpreter that may be old
and may not have resay, so it uses only the standard library.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import json
import os
import re
import sys
from typing import Any

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_AT_START = os.environ.get("RESAY_RUN") if __name__ == "sitecustomize" else None
_parsed = functools.lru_cache(maxsize=4)(json.loads)


def _run() -> Any:
    """What the present run asks of this hook, if there is one. A test may clear the environment."""
    said = os.environ.get("RESAY_RUN") or _AT_START
    return _parsed(said) if said else None


def _at_resay(run: Any, method: str, url: Any) -> str | None:
    """The start of the URL at which resay takes a request, if it is one for resay."""
    scheme = url.scheme.replace("ws", "http")
    port = url.port or (443 if scheme == "https" else 80)
    if str(url).startswith(run["url"]):
        return None
    if not re.fullmatch(run["hosts"], f"{url.host}:{port}"):
        by_path = scheme == "http" or (run["sealed"] and method.upper() == "POST")
        if not (by_path and re.search(run["paths"], url.path)):
            return None
    host = f"[{url.host}]" if ":" in url.host else url.host
    return f"{run['url']}/{scheme}/{host}:{port}"


def _is_own_server(run: Any, host: str | None, proxy: str | None) -> bool:
    """Through the proxy, a server that is not up yet would not look as if it refused."""
    return host in _LOOPBACK and proxy == run["proxies"][0]


def _patch_httpx(httpx: Any) -> None:
    def reroute(kind: Any, transport: Any, request: Any) -> tuple[Any, Any]:
        if not (run := _run()):
            return transport, request
        used = getattr(getattr(transport, "_pool", None), "_proxy_url", None)
        proxy = used and f"{used.host.decode()}:{used.port}"
        start = _at_resay(run, request.method, request.url)
        if start and (proxy in (None, *run["proxies"]) or run["sealed"]):
            url = start + request.url.raw_path.decode()
            parts = {name: getattr(request, name) for name in ("headers", "stream", "extensions")}
            request = httpx.Request(request.method, url, **parts)
            goes_direct = proxy not in (None, run["proxies"][0])
        else:
            goes_direct = request.url.scheme == "http" and _is_own_server(
                run, request.url.host, proxy
            )
        if goes_direct:  # over plain HTTP, on a connection that ends with its reply
            transport = kind(verify=False, limits=httpx.Limits(max_keepalive_connections=0))
        return transport, request

    def wrap(kind: Any, method: str) -> None:
        send = getattr(kind, method)
        setattr(kind, method, lambda self, request: send(*reroute(kind, self, request)))

    wrap(httpx.HTTPTransport, "handle_request")
    wrap(httpx.AsyncHTTPTransport, "handle_async_request")


def _patch_aiohttp(aiohttp: Any) -> None:
    make = aiohttp.ClientRequest.__init__

    def reroute(self: Any, method: str, url: Any, *more: Any, **named: Any) -> None:
        run, role, used = _run(), getattr(self, "resay_role", None), named.get("proxy")
        proxy = used and f"{used.host}:{used.port}"
        if run and method != "CONNECT" and (role is None or (role == "provider" and run["sealed"])):
            start = _at_resay(run, method, url)
            if start and (proxy in (None, *run["proxies"]) or run["sealed"]):
                url, named["proxy"] = type(url)(start + url.raw_path_qs, encoded=True), None
            elif _is_own_server(run, url.host, proxy):
                named["proxy"] = None
        make(self, method, url, *more, **named)

    aiohttp.ClientRequest.__init__ = reroute


def _patch_urllib(urllib: Any) -> None:
    use_proxy = urllib.ProxyHandler.proxy_open

    def unless_own_server(self: Any, request: Any, proxy: str, scheme: str) -> Any:
        run, url = _run(), urllib.urlparse(request.full_url)
        is_own = run and _is_own_server(run, url.hostname, proxy.rpartition("@")[2])
        if is_own and not _at_resay(run, request.get_method(), _Parts(url)):
            return None
        return use_proxy(self, request, proxy, scheme)

    urllib.ProxyHandler.proxy_open = unless_own_server


class _Parts:
    """A URL of urllib's, with the names that httpx and aiohttp use."""

    def __init__(self, url: Any) -> None:
        self.scheme, self.host, self.port, self.path = url.scheme, url.hostname, url.port, url.path


_PATCHES = {
    "httpx": _patch_httpx,
    "httpx2": _patch_httpx,
    "aiohttp": _patch_aiohttp,
    "urllib.request": _patch_urllib,
}


class _PatchOnImport:
    """An import hook, so that a program pays only for the libraries that it uses."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _PATCHES:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                if module.__name__ == name:
                    _PATCHES[name](module)

            spec.loader.exec_module = load_and_patch
        return spec


def install() -> None:
    """Once for a process. Outside a run, the patches change nothing."""
    if all(type(each).__name__ != _PatchOnImport.__name__ for each in sys.meta_path):
        sys.meta_path.insert(0, _PatchOnImport())
        for name in _PATCHES.keys() & sys.modules.keys():
            _PATCHES[name](sys.modules[name])


def _run_the_hidden_one() -> None:
    """Python loads only the first `sitecustomize` on its path."""
    rest = [each for each in sys.path if each != os.path.dirname(__file__)]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__, rest)) and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    install()
    _run_the_hidden_one()
