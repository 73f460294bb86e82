import numpy as np
import pytest

from faqonnx import Dataset, InputError
from faqonnx.data.options import DataOptions

FLAT, WINDOWS = np.arange(64), np.arange(64).reshape(8, 8)


@pytest.mark.parametrize(("data", "option"), [(WINDOWS, {"context": 4}), (FLAT, {"tokenizer": "tokenizer.json"})])
def test_an_option_for_text_is_refused_unless_some_set_of_data_has_use_for_it(tmp_path, data, option):
    (text := tmp_path / "text.txt").write_text("a b")
    for other in (None, WINDOWS):
        with pytest.raises(InputError, match=f"--{next(iter(option))} has no effect"):
            Dataset.open(data, DataOptions(**option), beside=other)
    assert Dataset.open(data, DataOptions(**option), beside=text).notes == []
