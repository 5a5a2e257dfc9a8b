import gc
import subprocess
import sys

from rl.core.memory import heavy_imports

SCRIPT = """
import atexit, gc
from rl.core.memory import heavy_imports, own_process
atexit.register(lambda: print(gc.get_freeze_count() > 0))
own_process()
with heavy_imports():
    pass
print(gc.get_freeze_count() > 0, gc.isenabled())
"""


def test_imports_are_spared_collection_only_in_a_process_of_ours_and_until_it_ends():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["True", "True", "False"]
    before = gc.get_freeze_count()
    with heavy_imports():
        assert not gc.isenabled()
    assert (gc.get_freeze_count(), gc.isenabled()) == (before, True)
