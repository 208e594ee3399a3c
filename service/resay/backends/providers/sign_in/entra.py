"""Microsoft Entra ID, with Azure's default chain of credentials."""

from azure.identity import DefaultAzureCredential, get_bearer_token_provider

from resay.backends.providers.sign_in import Signer

FIX = "give the workers a managed or workload identity, or AZURE_CLIENT_SECRET, or run `az login`"


def signer() -> Signer:
    scope = "https://cognitiveservices.azure.com/.default"
    token = get_bearer_token_provider(DefaultAzureCredential(), scope)
    return lambda _request: {"authorization": f"Bearer {token()}"}
