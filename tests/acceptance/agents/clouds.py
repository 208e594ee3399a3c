"""A tool loop with each cloud's official SDK, plain and streamed. Arguments: the SDK, a URL."""

import json
import sys

URL = sys.argv[2] if sys.argv[2:] else None
CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
PORT = {"type": "object", "properties": {"port": {"type": "string"}}}


def boto3_loop(question, stream):
    import boto3

    sdk = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=URL)
    tools = {"tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": PORT}}}]}
    messages = [{"role": "user", "content": [{"text": question}]}]
    fields = {"modelId": CLAUDE, "messages": messages, "toolConfig": tools}

    def ask():
        if not stream:
            thinking = {"additionalModelRequestFields": {"thinking": {"type": "enabled"}}}
            return sdk.converse(**fields, **thinking)["output"]["message"]["content"]
        use, text = {}, ""
        for event in sdk.converse_stream(**fields)["stream"]:
            use |= event.get("contentBlockStart", {}).get("start", {}).get("toolUse", {})
            delta = event.get("contentBlockDelta", {}).get("delta", {})
            text += delta.get("text", "") + delta.get("toolUse", {}).get("input", "")
        return [{"toolUse": use | {"input": json.loads(text)}} if use else {"text": text}]

    id = (content := ask())[-1]["toolUse"]["toolUseId"]
    result = {"toolResult": {"toolUseId": id, "content": [{"text": "14:10"}]}}
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    return id, ask()[-1]["text"]


def claude_loop(sdk, model, question, stream):
    messages = [{"role": "user", "content": question}]
    tools = [{"name": "tide", "input_schema": PORT}]
    fields = {"model": model, "max_tokens": 100, "messages": messages, "tools": tools}

    def ask():
        if not stream:
            return sdk.messages.create(**fields).content
        with sdk.messages.stream(**fields) as events:
            return events.get_final_message().content

    [use] = ask()
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "14:10"}
    messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return use.id, ask()[0].text


def bedrock_loop(*how):
    from anthropic import AnthropicBedrock

    return claude_loop(AnthropicBedrock(aws_region="us-east-1", base_url=URL), CLAUDE, *how)


def vertex_loop(*how):
    from anthropic import AnthropicVertex

    sdk = AnthropicVertex(project_id="tides", region="us-east5", base_url=URL and f"{URL}/v1")
    return claude_loop(sdk, "claude-sonnet-4-5@20250929", *how)


def genai_loop(question, stream):
    from google import genai

    options = {"base_url": URL} if URL else None
    sdk = genai.Client(vertexai=True, project="tides", location="us-east5", http_options=options)
    tools = [{"function_declarations": [{"name": "tide", "parameters_json_schema": PORT}]}]
    chat = sdk.chats.create(model="gemini-2.5-flash", config={"tools": tools})

    def ask(said):
        return list(chat.send_message_stream(said)) if stream else [chat.send_message(said)]

    [call] = [call for each in ask(question) for call in each.function_calls or ()]
    told = {"function_response": {"id": call.id, "name": "tide", "response": {"output": "14:10"}}}
    return call.id, "".join(each.text or "" for each in ask(genai.types.Part(**told)))


def azure_loop(question, stream):
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider
    from openai import AzureOpenAI

    scope = "https://cognitiveservices.azure.com/.default"
    sdk = AzureOpenAI(
        azure_endpoint=URL or "https://tides.openai.azure.com",
        api_version="2024-10-21",
        azure_ad_token_provider=get_bearer_token_provider(DefaultAzureCredential(), scope),
    )
    messages = [{"role": "user", "content": question}]
    tools = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]
    fields = {"model": "gpt-4o-mini", "messages": messages, "tools": tools}

    def ask():
        if not stream:
            return sdk.chat.completions.create(**fields).choices[0].message
        with sdk.chat.completions.stream(**fields) as events:
            return events.get_final_completion().choices[0].message

    id = (said := ask()).tool_calls[0].id
    messages += [said, {"role": "tool", "tool_call_id": id, "content": "14:10"}]
    return id, ask().content


for streams in (False, True):
    print(json.dumps(globals()[f"{sys.argv[1]}_loop"](f"High tide? {streams}", streams)))
