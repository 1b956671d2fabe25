"""The allocator is the whole process's, so these tests each start one."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="there is no C++ compiler")


def run(program, **variables):
    start = "import torch, psutil, random, os\nfrom anabranch.kernels.cpu import allocators\n"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")} | variables
    command = [sys.executable, "-c", start + textwrap.dedent(program)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_blocks_never_overlap_and_join_up_again_when_freed():
    run("""
        from concurrent.futures import ThreadPoolExecutor
        earlier = torch.ones(2**18)
        allocators.tune(torch, with_arena=True)
        assert allocators._arena()
        del earlier
        first = torch.empty(2**16).data_ptr()

        def churn(seed):
            rng, live = random.Random(seed), {}
            for number in range(300):
                live[number] = torch.full((rng.choice([0, 5, 2**15 - 1, 2**15, rng.randrange(2**19)]),), number)
                if len(live) > 20:
                    gone = rng.choice(list(live))
                    assert (live.pop(gone) == gone).all()

        list(ThreadPoolExecutor(3).map(churn, range(3)))
        assert torch.empty(2**27).data_ptr() == first

        kept, freed = torch.ones(2**20), torch.ones(2**26)
        del freed
        before = psutil.Process().memory_info().rss
        allocators.release()
        assert before - psutil.Process().memory_info().rss > 0.9 * 2**28 and kept.all()

        if not (child := os.fork()):
            kept.numpy()[:] = 0
            torch.empty(2**20)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0 and kept.all()

        from anabranch.distributed.devices import is_out_of_memory
        try:
            torch.empty(2**50)
        except RuntimeError as error:
            assert is_out_of_memory(error)
        else:
            raise AssertionError
    """)


def test_freed_memory_is_kept_only_while_an_owner_lives():
    run("""
        def kept():
            before = psutil.Process().memory_info().rss
            tensor, buffer = torch.ones(2**24), bytearray(b"x") * 2**26
            del tensor, buffer
            return (psutil.Process().memory_info().rss - before) / 2**26

        first, second = torch.nn.Module(), torch.nn.Module()
        for owner in (first, second, first):
            allocators.tune(owner, with_arena=True)
        outliving = torch.ones(2**24)
        del owner, first
        assert kept() > 1.8
        full = psutil.Process().memory_info().rss
        del second, outliving
        assert full - psutil.Process().memory_info().rss > 2.7 * 2**26 and kept() < 0.2
    """)


@pytest.mark.parametrize(
    ("variables", "warns"), [({"CXX": "false"}, True), ({"MALLOC_MMAP_THRESHOLD_": "4096"}, False)]
)
def test_without_a_compiler_or_where_the_user_tunes_malloc_pytorch_keeps_its_own(variables, warns):
    said = run(
        "allocators.tune(torch, with_arena=True); allocators.release(); assert not allocators._arena()", **variables
    )
    assert ("without the compiled allocator" in said) == warns
