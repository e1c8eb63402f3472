import gc
import sys
import weakref

from gpufsa.core.collector import collector_paused


class Loop:
    def __init__(self):
        self.itself = self


def test_garbage_from_a_pause_goes_with_the_next_young_collection():
    with collector_paused():
        garbage = weakref.ref(Loop())
    gc.collect(1)
    assert garbage() is None and gc.isenabled()


def test_imports_leave_nothing_frozen_and_thaw_nothing(monkeypatch):
    def frozen_after_importing(name):
        with collector_paused():
            monkeypatch.setitem(sys.modules, name, sys)
        return gc.get_freeze_count()

    before = gc.get_freeze_count()
    assert frozen_after_importing("one module") == before
    gc.freeze()
    try:
        assert frozen_after_importing("another") > before
    finally:
        gc.unfreeze()
