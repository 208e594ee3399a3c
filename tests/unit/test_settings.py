import pytest

from resay.backends.store.redis.urls import open_client
from resay.core.errors import ConfigError
from resay.core.settings import load_settings

LOCAL = '[providers.local]\nbase_url = "http://127.0.0.1:1/v1/"\n'


@pytest.fixture
def load(tmp_path):
    def load(toml="", encoding="utf-8", **environ):
        (tmp_path / "resay.toml").write_text(toml, encoding)
        return load_settings({"RESAY_CONFIG": str(tmp_path / "resay.toml"), **environ})

    return load


def test_the_environment_wins_over_the_file_and_the_file_over_defaults(load):
    settings = load(
        'prefix = "file"\nttl_s = 5', RESAY_PREFIX="env", OPENAI_BASE_URL="http://gateway"
    )
    assert (settings.prefix, settings.ttl_s, settings.gateway_port) == ("env", 5, 8080)
    assert settings.providers["openai"].base_url == "https://api.openai.com/v1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(load, encoding):
    settings = load((LOCAL + '\nmodels = ["llama*"]').replace("\n", "\r\n"), encoding)
    assert settings.providers["local"].base_url == "http://127.0.0.1:1/v1"
    assert [settings.provider_for(m, "openai") for m in ("llama3", "gpt-5")] == ["local", "openai"]


@pytest.mark.parametrize(
    ("model", "default", "provider"),
    [
        *((model, "openai", "openai") for model in ("o3", "ft:gpt-4o:acme", "chatgpt-4o-latest")),
        ("", "openai", "openai"),  # a moderation need name no model
        ("claude-haiku-4-5", "anthropic", "anthropic"),
        ("models/gemma-3-4b-it", "gemini", "gemini"),
        *((model, "openai", "") for model in ("gpt-oss:20b", "olmo2", "claude-haiku-4-5")),
        ("text-embedding-nomic-embed-text-v1.5", "openai", ""),
        ("qwen3", "anthropic", ""),
    ],
)
def test_a_maker_s_host_gets_only_its_own_models_once_any_are_listed(
    load, model, default, provider
):
    assert load(LOCAL + 'models = ["llama*"]').provider_for(model, default) == provider
    assert load(LOCAL).provider_for(model, default) == default


@pytest.mark.parametrize(
    ("toml", "environ", "message"),
    [
        (
            LOCAL + "concurrency = 0",
            {},
            "providers.local.concurrency is 0; use a whole number from 1",
        ),
        (LOCAL + "concurency = 2", {}, "concurency is not a setting; did you mean concurrency"),
        (LOCAL + 'models = "llama"', {}, "providers.local.models is 'llama'; use a list"),
        (LOCAL + 'api_key_env = "sk-secret"', {}, "api_key_env must name a variable"),
        (LOCAL + "deadline_s = 5000", {}, "deadline_s is 5000; use a number above 0 up to 1140"),
        (LOCAL + "endpoints = 3", {}, "providers.local.endpoints must be a list of tables"),
        (LOCAL + 'endpoints = [{ api_key = "secret" }]', {}, r"endpoints\[0\].api_key is not a"),
        (LOCAL + 'endpoints = [{ base_url = "secret" }]', {}, "base_url is not a valid URL"),
        (LOCAL + 'endpoints = [{ name = "3" }, {}]', {}, "has two endpoints named 3"),
        (LOCAL + 'api_key_env = "A"\napi_key_file = "b"', {}, "has both api_key_env and"),
        (LOCAL + 'fallbacks = [{ provider = "locl" }]', {}, "provider is 'locl'; use one of local"),
        (LOCAL + 'fallbacks = [{ provider = "local" }]', {}, "is the provider itself"),
        (LOCAL.replace("local", "OpenAI"), {}, "providers.OpenAI .*; write providers.openai"),
        (LOCAL + 'models = ["llama*, qwen*"]', {}, "models has 'llama., qwen.', which no model"),
        (LOCAL + 'models = ["llama* qwen*"]', {}, "give each pattern its own quotes"),
        (LOCAL + 'prices."a,b" = { input = 1 }', {}, "local.prices has 'a,b'"),
        (LOCAL + 'fallbacks = [{ provider = "openai", for_models = [" a"] }]', {}, "for_models"),
        ('namespaces.a.models = ["gpt-*|o3"]', {}, "namespaces.a.models has"),
        ("[providers.local]", {}, "providers.local.base_url is missing"),
        ("providers = 3", {}, "providers must be a table"),
        ("prefix = ", {}, "is not valid TOML"),
        ("", {"RESAY_METRICS_PORT": "http"}, "RESAY_METRICS_PORT is 'http'; use a whole number"),
        ("", {"RESAY_ON_CACHE_DOWN": "panic"}, "use one of call, wait"),
        ("", {"RESAY_PREFIX": "a*"}, "RESAY_PREFIX is 'a"),
        ("", {"RESAY_AMQP_URL": "me:secret@host"}, "RESAY_AMQP_URL is not a valid URL"),
        ("", {"RESAY_REDIS_URL": "redis://:sec/ret@host"}, "RESAY_REDIS_URL is not a valid URL"),
        ("", {"RESAY_OPENAI_BASE_URL": "localhost:80"}, "RESAY_OPENAI_BASE_URL is not a valid URL"),
        ("", {"RESAY_CONFIG": "/no/such/file"}, "Check RESAY_CONFIG"),
    ],
)
def test_a_bad_setting_is_named_with_the_way_out(load, toml, environ, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load(toml, **environ)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("form", ["", "+cluster", "+sentinel"])
def test_a_redis_option_has_its_type_in_every_form_of_url(form):
    path = "master" if form == "+sentinel" else ""
    url = f"rediss{form}://ann:p%40@host/{path}?health_check_interval=30&ssl_check_hostname=false"
    options = open_client(url, 1, 1).get_connection_kwargs()
    assert options["health_check_interval"] == 30
    assert options["ssl_check_hostname"] is False
    assert options["password"] == "p@"
    with pytest.raises(ConfigError, match="option that is not valid"):
        open_client(f"{url}&no_such=1", 1, 1)
