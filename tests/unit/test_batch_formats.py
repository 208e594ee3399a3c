"""A batch line that cannot be read is refused with a reason that helps to correct it."""

import pytest

from resay.client.batch import formats
from resay.core.errors import Refused


@pytest.mark.parametrize("field", ["messages", "contents", "prompt", "input"])
def test_a_line_of_no_known_api_is_told_each_field_that_would_identify_one(field):
    with pytest.raises(Refused, match=field):
        formats.parse(b'{"custom_id": "a", "body": {"model": "gpt-4o-mini"}}', "1")
