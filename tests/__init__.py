import pytest

# Before conftest.py imports any of it.
pytest.register_assert_rewrite("testkit")
