"""An agent that runs unchanged under `resay run`: Google's Gen AI SDK."""

from google import genai


def get_tide(port: str) -> str:
    """The next high tide in a port."""
    return f"14:10 in {port}"


with genai.Client() as client:
    chat = client.chats.create(model="gemini-2.5-flash", config={"tools": [get_tide]})
    print(chat.send_message("When is high tide in Brest?").text)
