"""An agent that runs unchanged under `resay run`: LangChain and LangGraph."""

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI


def get_tide(port: str) -> str:
    """The next high tide in a port."""
    return f"14:10 in {port}"


for model in (ChatOpenAI(model="gpt-4o-mini"), ChatAnthropic(model="claude-sonnet-5-5")):
    graph = create_agent(model, [get_tide])
    state = graph.invoke({"messages": [("user", "When is high tide in Brest?")]})
    print(state["messages"][-1].text)
