"""The collector is always left as it was found."""

import gc
import os

import pytest

from graphdrop.base.garbage import collection_paused


def test_it_resumes_after_the_outermost_block_even_if_that_fails():
    with pytest.raises(KeyboardInterrupt), collection_paused():  # noqa: PT012
        with collection_paused():
            pass
        assert not gc.isenabled()
        raise KeyboardInterrupt
    assert gc.isenabled()


def test_one_that_the_user_turned_off_stays_off():
    gc.disable()
    try:
        with collection_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_pause_collects():
    with collection_paused():
        if not (child := os.fork()):
            os._exit(gc.isenabled())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
