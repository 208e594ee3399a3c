"""The Vercel AI SDK, versions 6 and 7: call options in, a generate result out."""

from resay.protocol.apis.ai_sdk.answer import generate_result
from resay.protocol.apis.ai_sdk.request import chat_request

__all__ = ["chat_request", "generate_result"]
