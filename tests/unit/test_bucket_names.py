"""The names and the bytes of a bucket's objects."""

from hypothesis import given
from hypothesis import strategies as st

from resay.backends.store import bucket
from resay.backends.store.base import Address

KEY = "v1:" + "a" * 64
NAMESPACES = st.text(min_size=1, max_size=128) | st.sampled_from(["..", "a/answer", "🌊" * 128])


@given(NAMESPACES, st.sampled_from(bucket.KINDS), st.sampled_from(["", "f" * 32]))
def test_a_name_gives_its_address_back_and_suits_any_file_system(namespace, kind, user):
    name = bucket.name_of(address := Address(kind, namespace, KEY, user))
    assert bucket.address_of(name) == address
    assert name == name.lower()
    assert len(name.encode()) < 1000
    assert all(0 < len(part) < 256 and not part.startswith(".") for part in name.split("/"))


@given(st.text())
def test_an_object_of_another_program_has_no_address(name):
    assert bucket.address_of(name) is None
    assert bucket.address_of(f"~{name}!/answer/{KEY.replace(':', '-')}") is None


@given(st.binary(min_size=1), st.data())
def test_any_changed_byte_is_noticed(value, data):
    raw = bytearray(bucket.pack("a", value, 5.0))
    assert bucket.unpack("a", bytes(raw), b"")[:2] == (value, 5.0)
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= data.draw(st.integers(1, 255))
    assert bucket.unpack("a", bytes(raw), b"").value is None
