"""An agent that runs unchanged under `resay run`: pydantic-ai."""

from pydantic_ai import Agent


def get_tide(port: str) -> str:
    """The next high tide in a port."""
    return f"14:10 in {port}"


for model in ("openai:gpt-4o-mini", "anthropic:claude-sonnet-5-5"):
    agent = Agent(model, tools=[get_tide])
    print(agent.run_sync("When is high tide in Brest?").output)

# resay's controls travel as headers. Here one prompt gets three separately cached answers.
poet = Agent("openai:gpt-4o-mini")
for sample in range(3):
    settings = {"extra_headers": {"x-resay-sample": str(sample)}}
    print(poet.run_sync("Write a line about the sea.", model_settings=settings).output)
