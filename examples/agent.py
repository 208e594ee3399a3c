"""An agent on Run and Toolbox. Run it twice: the second time, no model is called."""

import asyncio

import resay

tools = resay.Toolbox()


@tools.tool(cache_s=3600)
async def get_tide(port: str) -> str:
    """The time of the next high tide at a port."""
    print(f"looking up {port}")
    return {"Brest": "14:10", "Cork": "15:25", "Vigo": "12:55"}.get(port, "unknown")


@tools.tool
def file_report(text: str) -> str:
    """Hand in the final answer."""
    print(f"report: {text}")
    return "filed"


async def main() -> None:
    messages = [{"role": "user", "content": "Is high tide first at Brest, Cork or Vigo?"}]
    body = {"model": "gpt-4o-mini", "messages": messages, "tools": tools.definitions()}
    async with resay.connect() as client, tools:
        run = client.run()
        while (result := await run.request(body)).tool_calls and run.attempt < 10:
            messages += await tools.run(result)
        finalizer = {"type": "function", "function": {"name": "file_report"}}
        await tools.run(await run.request(body | {"tool_choice": finalizer}))
        print(f"run {run.id} made {run.attempt} requests")


asyncio.run(main())
