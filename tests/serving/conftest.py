import pytest

pytest.register_assert_rewrite("tests.serving.both_servers")
