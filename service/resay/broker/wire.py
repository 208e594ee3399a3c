"""A correction to how pamqp, the codec under aio-pika, treats short strings."""

from pamqp import decode, encode


def _read(data: bytes) -> tuple[int, str]:
    end = data[0] + 1
    return end, data[1:end].decode("utf-8", "surrogateescape")


def _write(text: str) -> bytes:
    raw = str.encode(text, "utf-8", "surrogateescape")
    if len(raw) > 255:
        raise TypeError("an AMQP short string holds at most 255 bytes")
    return bytes([len(raw)]) + raw


def accept_any_bytes_in_properties() -> None:
    """AMQP allows a binary correlation id, but pamqp ends the connection on one.

    The message would then be redelivered, and end every worker's connection for ever.
    """
    decode.METHODS["shortstr"] = _read
    encode.METHODS["shortstr"] = _write
