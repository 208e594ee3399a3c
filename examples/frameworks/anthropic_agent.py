"""An agent that runs unchanged under `resay run`: Anthropic SDK."""

from anthropic import Anthropic, beta_tool


@beta_tool
def get_tide(port: str) -> str:
    """The next high tide in a port."""
    return f"14:10 in {port}"


runner = Anthropic().beta.messages.tool_runner(
    model="claude-sonnet-5-5",
    max_tokens=1024,
    tools=[get_tide],
    messages=[{"role": "user", "content": "When is high tide in Brest?"}],
)
print(runner.until_done().content[-1].text)
