import sys

import psutil
import pytest
import torch
from safetensors.torch import save_file

from rl.model.files.tensor_files import MappedWeights


def test_tensors_of_any_type_and_size_outlast_their_file_and_later_reads(tmp_path):
    tensors = {
        "matrix": torch.randn(70, 33),
        "half": torch.randn(5).bfloat16(),
        "flags": torch.tensor([True, False, True]),
        "number": torch.tensor(3),
        "empty": torch.zeros(0, 4),
    }
    save_file(tensors, file := tmp_path / "weights")
    mapped = MappedWeights([file])
    file.unlink()
    torch.testing.assert_close(dict(mapped), tensors, atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_pass_keeps_only_a_part_of_the_file_resident(tmp_path):
    save_file({str(index): torch.ones(2**18) for index in range(32)}, file := tmp_path / "weights")
    mapped = MappedWeights([file])
    assert sum(tensor.sum() for tensor in mapped.values()) == 2**23
    [resident] = [each.rss for each in psutil.Process().memory_maps() if each.path == str(file)]
    assert resident < file.stat().st_size / 4
