import logging
from types import SimpleNamespace

from raymeta import progress


def test_time_left_does_not_count_the_start_of_workers(monkeypatch, caplog):
    clock = iter([0, 600, 620])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=clock.__next__))
    with caplog.at_level(logging.INFO, "raymeta"), progress.progress("Work", 8, 4) as advance:
        advance(5, 0.5)
        advance(6, 0.25)
    assert caplog.messages == [
        "Work: step 5 of 8, loss 0.5000",
        "Work: step 6 of 8, loss 0.2500, 0:00:40 left",
    ]
