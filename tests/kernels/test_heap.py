import platform
import subprocess
import sys

import pytest

from tests.helpers import ROOT

# It needs a new process, because freeing any large tensor changes what glibc keeps.
SCRIPT = """
import gc, resource, time, torch, bayesnn as bnn

def page_faults():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        temporaries = [bytearray(2**20) for _ in range(16)]
        del temporaries
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

model = bnn.BayesianLinear(64, 64)
model(torch.ones(64)).sum().backward()
print(page_faults())
bnn.kl_divergence(model)
time.sleep(0.2)
bnn.kl_divergence(model)
print(page_faults())
del model
gc.collect()
print(page_faults())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_only_while_a_model_in_training_lives():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT)
    before, during, after = map(int, output.split())
    assert 10 * during < min(before, after)
