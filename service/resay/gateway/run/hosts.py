"""Which hosts are providers', and which paths are model calls. No I/O."""

import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from resay.core.errors import ConfigError

_AZURE_KEYS = "AZURE_OPENAI_API_KEY AZURE_API_KEY"
# The providers' hosts, each with the variables in which SDKs look for its key.
KNOWN = {
    "api.openai.com": "OPENAI_API_KEY",
    "*.api.openai.com": "OPENAI_API_KEY",
    "api.anthropic.com": "ANTHROPIC_API_KEY",
    "generativelanguage.googleapis.com": "GEMINI_API_KEY",
    "*.openai.azure.com": _AZURE_KEYS,
    "*.cognitiveservices.azure.com": _AZURE_KEYS,
    "*.services.ai.azure.com": _AZURE_KEYS,
    "*.models.ai.azure.com": _AZURE_KEYS,
    "ai-gateway.vercel.sh": "AI_GATEWAY_API_KEY",
    "api.cerebras.ai": "CEREBRAS_API_KEY",
    "api.cohere.ai": "CO_API_KEY COHERE_API_KEY",
    "api.cohere.com": "CO_API_KEY COHERE_API_KEY",
    "api.deepinfra.com": "DEEPINFRA_API_KEY",
    "api.deepseek.com": "DEEPSEEK_API_KEY",
    "api.fireworks.ai": "FIREWORKS_API_KEY",
    "api.groq.com": "GROQ_API_KEY",
    "api.mistral.ai": "MISTRAL_API_KEY",
    "api.moonshot.ai": "MOONSHOT_API_KEY",
    "api.perplexity.ai": "PERPLEXITY_API_KEY",
    "api.portkey.ai": "PORTKEY_API_KEY",
    "api.sambanova.ai": "SAMBANOVA_API_KEY",
    "api.together.ai": "TOGETHER_API_KEY",
    "api.together.xyz": "TOGETHER_API_KEY",
    "api.voyageai.com": "VOYAGE_API_KEY",
    "api.x.ai": "XAI_API_KEY",
    "codestral.mistral.ai": "CODESTRAL_API_KEY",
    "gateway.ai.cloudflare.com": "",
    "integrate.api.nvidia.com": "NVIDIA_API_KEY",
    "oai.helicone.ai": "",
    "openrouter.ai": "OPENROUTER_API_KEY",
    "router.huggingface.co": "",
}
# An authority can be constrained only to whole names, so the regions are listed.
_AWS_REGIONS = """us-east-1 us-east-2 us-west-1 us-west-2 us-gov-east-1 us-gov-west-1 ca-central-1
    ca-west-1 mx-central-1 sa-east-1 eu-central-1 eu-central-2 eu-north-1 eu-south-1 eu-south-2
    eu-west-1 eu-west-2 eu-west-3 il-central-1 me-central-1 me-south-1 af-south-1 ap-east-2
    ap-northeast-1 ap-northeast-2 ap-northeast-3 ap-south-1 ap-south-2 ap-southeast-1 ap-southeast-2
    ap-southeast-3 ap-southeast-4 ap-southeast-5 ap-southeast-7"""
_GOOGLE_REGIONS = """us-central1 us-east1 us-east4 us-east5 us-south1 us-west1 us-west4
    northamerica-northeast1 southamerica-east1 europe-central2 europe-north1 europe-southwest1
    europe-west1 europe-west2 europe-west3 europe-west4 europe-west6 europe-west8 europe-west9
    asia-east1 asia-east2 asia-northeast1 asia-northeast3 asia-south1 asia-southeast1
    australia-southeast1 me-central1 me-central2 me-west1"""
KNOWN |= {f"bedrock-runtime.{each}.amazonaws.com": "" for each in _AWS_REGIONS.split()}
KNOWN |= {f"bedrock-mantle.{each}.api.aws": "" for each in _AWS_REGIONS.split()}
KNOWN |= {f"{each}-aiplatform.googleapis.com": "" for each in _GOOGLE_REGIONS.split()}
KNOWN |= {f"aiplatform.{each}googleapis.com": "" for each in ("", "us.rep.", "eu.rep.")}
# The clouds' other hosts, whose connections are not opened.
_OTHER_PROVIDERS = (
    r"bedrock(-agent)?-(runtime|mantle)[\w.-]*\.(amazonaws\.com|api\.aws):\d+",
    r"([\w-]+-)?aiplatform\.([\w.]+\.)?googleapis\.com:\d+",
)
# The hooks use these patterns too, so they must mean the same in JavaScript.
ONLY_A_MODELS = (
    r"/v1/(images|audio)/\w+|:((streamG|g)enerateContent|countTokens|\w*[Ee]mbedContents?)"
    r"|:(streamR|r)awPredict|/model/[^/]+/(converse(-stream)?|invoke-with-response-stream)"
)
LISTS_MODELS = r"/v1/models|/api/tags"
MODEL_PATH = re.compile(
    r"(/completions|/v1/messages(/count_tokens)?|/responses(/compact|/input_tokens)?"
    r"|/embeddings|/moderations|/rerank|/api/(chat|generate|embed|show)|/model/[^/]+/invoke"
    f"|{ONLY_A_MODELS}|{LISTS_MODELS})$"
)
_NAME = re.compile(r"(\*\.)?([\w-]+\.)*[\w-]+|[0-9a-f:.]+", re.ASCII)


class Hosts:
    """The hosts whose calls a run reads: the known ones, and some that are `added`.

    Each is a name, with a port unless it stands for all ports.
    """

    def __init__(self, added: Iterable[str] = ()) -> None:
        places = dict.fromkeys(filter(None, map(_name_and_port, (*KNOWN, *added))))
        self.names = frozenset(name for name, _ in places)
        patterns = [
            re.escape(name).replace(r"\*", r"[\w.-]+") + (f":{port}" if port else r":\d+")
            for name, port in places
        ]
        self.watched = re.compile("|".join(patterns))  # both patterns match `host:port`
        self.providers = re.compile("|".join([*patterns, *_OTHER_PROVIDERS]))


def check_host(label: str, host: str) -> None:
    if _name_and_port(host) is None:
        way_out = "give a name with no scheme or path, such as llm.example.com or localhost:8443"
        raise ConfigError(f"{label} is not a host; {way_out}")


def host_of(url: str) -> str:
    """A URL's host and port, as `Hosts` takes them. It is empty for what is no URL."""
    with suppress(ValueError):
        parts = urlsplit(url)
        port = "" if parts.port else {"http": ":80", "https": ":443"}.get(parts.scheme, "")
        return parts.netloc.rpartition("@")[2] + port
    return ""


def key_variables(url: str) -> list[str]:
    name = urlsplit(url).hostname or ""
    found = (keys for known, keys in KNOWN.items() if f".{name}".endswith(known.lstrip("*")))
    return next(found, "").split()


def is_public(url: str) -> bool:
    """Whether everybody calls this host by the same name, unlike a server or an Azure resource."""
    return urlsplit(url).hostname in KNOWN


def _name_and_port(host: str) -> tuple[str, int | None] | None:
    with suppress(ValueError):
        parts = urlsplit(f"//{host}")
        name = (parts.hostname or "").encode("idna").decode()
        if parts.netloc == host and "@" not in host and parts.port != 0 and _NAME.fullmatch(name):
            return name, parts.port
    return None
