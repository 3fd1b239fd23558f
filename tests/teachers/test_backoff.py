import time
from email.utils import formatdate

import pytest

from flash.teachers.backoff import pause_seconds


@pytest.mark.parametrize(("failures", "most"), [(1, 0.5), (2, 1), (4, 4), (5000, 30)])
def test_pauses_double_up_to_a_cap_and_differ(failures, most):
    pauses = {pause_seconds(failures, None) for _ in range(20)}
    assert len(pauses) > 1
    assert most / 2 <= min(pauses) <= max(pauses) <= most


def test_retry_after_is_honoured_up_to_the_cap():
    assert 7 <= pause_seconds(1, "7") <= 7.5
    assert 8 <= pause_seconds(1, formatdate(time.time() + 10, usegmt=True)) <= 10.5
    assert pause_seconds(1, "86400") == 30


@pytest.mark.parametrize("header", ["soon", "-5", "nan", ""])
def test_a_senseless_retry_after_is_ignored(header):
    assert 0.25 <= pause_seconds(1, header) <= 0.5
