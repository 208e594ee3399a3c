"""What a program's environment says of its providers, and the variables that resay sets in it."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from yarl import URL

from resay.core import jsontext
from resay.core.errors import ConfigError, InputError
from resay.core.files import open_text, write_errors
from resay.core.network import RUN_VARIABLE, TRUST_VARIABLES, Network
from resay.core.settings import check_url
from resay.gateway.run import clouds
from resay.gateway.run.calls import STAND_IN, plain
from resay.gateway.run.hosts import MODEL_PATH, host_of
from resay.gateway.run.proxy import Proxy, Watch

# For each built-in provider, the official SDK's first. LangChain, LlamaIndex, LiteLLM and promptfoo
# read the others. One that is set is pointed at resay, for a client that would use no proxy.
BASE_URLS = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_BASE_URL"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL",),
}
_NAMES_A_PROVIDER = re.compile(
    r"AZURE_API_BASE|AWS_ENDPOINT_URL_BEDROCK_RUNTIME|"
    r"\w*(OPENAI|ANTHROPIC|GEMINI|GROQ|MISTRAL|OPENROUTER|TOGETHER|DEEPSEEK|XAI"
    r"|OLLAMA|LLM|BEDROCK|VERTEX)\w*_(BASE_URL|API_BASE|API_URL|ENDPOINT)"
)
_ASSIGNMENT = re.compile(r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*["']?([^\s"']*)""", re.M)
_HOOKS = Path(__file__).with_name("hooks")


def dotenv() -> dict[str, str]:
    """The variables in the `.env` files that the program may load. resay never sets them."""
    found: dict[str, str] = {}
    for path in filter(os.path.isfile, (".env", ".env.local")):
        with suppress(InputError), open_text(path) as file:
            found.update(_ASSIGNMENT.findall(file.read()))
    return found


def hosts_named_in(variables: Mapping[str, str]) -> list[str]:
    return [
        host_of(url.strip()) for name, url in variables.items() if _NAMES_A_PROVIDER.fullmatch(name)
    ]


def base_urls_in(environ: Mapping[str, str]) -> dict[str, str]:
    """Where the environment has each built-in provider, if it says so. Raises ConfigError."""
    found: dict[str, str] = {}
    for provider, variables in BASE_URLS.items():
        for variable in variables:
            if url := environ.get(variable, "").strip():
                check_url(variable, url, ("http", "https"))
                # The AI SDK wants Anthropic's with the /v1 that resay adds itself.
                base = plain(URL(url)).removesuffix("" if provider == "openai" else "/v1")
                found.setdefault(provider, base)
    return found


def check_proxies(network: Network) -> None:
    """Raise ConfigError unless resay can use the user's proxies, since it takes their place."""
    for scheme in ("https", "http"):
        name = scheme if scheme in network.proxies else "all"
        if (url := network.proxies.get(name, "")).startswith("socks"):
            way_out = "Set HTTPS_PROXY and HTTP_PROXY to an HTTP proxy"
            raise ConfigError(
                f"{name.upper()}_PROXY is a SOCKS proxy, which resay cannot use. {way_out}"
            )
        if url:
            check_url(
                f"{name.upper()}_PROXY", url if "://" in url else f"http://{url}", ("http", "https")
            )


def for_program(
    environ: Mapping[str, str],
    proxy: Proxy,
    watch: Watch,
    keys: Iterable[str],
    recorded: Iterable[str],
) -> dict[str, str]:
    """The variables to set. Each of `keys` that the program lacks is given a stand-in."""
    changes = dict.fromkeys(("http_proxy", "https_proxy"), proxy.url) | {"no_proxy": ""}
    changes |= {name.upper(): value for name, value in changes.items()}
    changes |= _bundles(proxy, watch)
    changes |= {
        name: _through(proxy, url)
        for variables in BASE_URLS.values()
        for name in variables
        if (url := environ.get(name, "").strip())
    }
    held = {name for name, value in (dotenv() | dict(environ)).items() if value}
    held |= {"GEMINI_API_KEY"} if "GOOGLE_API_KEY" in held else set()  # its SDK warns of two
    changes |= dict.fromkeys(set(keys) - held, STAND_IN)
    token_url = _through(proxy, clouds.TOKEN_URL)
    changes |= clouds.stand_ins(recorded, held, token_url, proxy.folder)
    preload = f"--require {jsontext.encode(str(_HOOKS / 'preload.cjs')).decode()}"
    changes["NODE_OPTIONS"] = f"{preload} {environ.get('NODE_OPTIONS', '')}".strip()
    changes["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_HOOKS), environ.get("PYTHONPATH"))))
    own_proxies = (proxy.url, *proxy.forwarder.network.proxies.values())
    for_hooks = {
        "url": proxy.direct_url,
        "hosts": (watch.hosts.providers if watch.sealed else watch.hosts.watched).pattern,
        "paths": MODEL_PATH.pattern,
        "sealed": watch.sealed,
        "proxies": [host_of(each) for each in own_proxies],
        "changed": {name: (environ.get(name), value) for name, value in changes.items()},
    }
    return changes | {RUN_VARIABLE: jsontext.encode(for_hooks).decode()}


def _through(proxy: Proxy, url: str) -> str:
    parts, ours = urlsplit(url), urlsplit(proxy.direct_url)
    login, at, host = parts.netloc.rpartition("@")
    path = f"{ours.path}/{parts.scheme}/{host}{parts.path}"
    return parts._replace(scheme="http", netloc=f"{login}{at}{ours.netloc}", path=path).geturl()


def _bundles(proxy: Proxy, watch: Watch) -> dict[str, str]:
    """For each variable, a file with what it trusted before and the run's own authority."""
    ours, files = proxy.authority(watch.hosts.names).certificate, {}
    for variable in TRUST_VARIABLES:
        bundle = b"\n".join([*proxy.forwarder.network.roots_under(variable), ours])
        path = proxy.folder / f"{hashlib.sha256(bundle).hexdigest()[:16]}.pem"
        if not path.exists():
            with write_errors(f"the certificates for the program to {proxy.folder}"):
                path.write_bytes(bundle)
        files[variable] = str(path)
    return files
