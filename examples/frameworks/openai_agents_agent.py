"""An agent that runs unchanged under `resay run`: OpenAI Agents SDK."""

from agents import Agent, ModelSettings, Runner, function_tool


@function_tool
def get_tide(port: str) -> str:
    """The next high tide in a port."""
    return f"14:10 in {port}"


agent = Agent(name="Tides", model="gpt-4o-mini", tools=[get_tide])
print(Runner.run_sync(agent, "When is high tide in Brest?").final_output)

# resay's controls travel as headers. This run fails if a step is not stored, so it never pays.
offline = agent.clone(
    model_settings=ModelSettings(extra_headers={"x-resay-cache": "only", "x-resay-sample": "0"})
)
print(Runner.run_sync(offline, "When is high tide in Brest?").final_output)
