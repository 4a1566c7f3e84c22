"""A dict of columns as a table, which is what Ray Data and `datasets` give to a function."""

import numpy as np
import pytest


def test_arrays_come_back_as_arrays_and_lists_as_lists(client, echo_pipeline):
    texts, sizes = np.array(["a", None], object), np.array([[0.1], [2]], np.float32)
    table = client.table({"q": texts, "size": sizes}, "{q} {size}", chat=False, column="answer")
    assert table["answer"].tolist() == ["a [0.1]", None]
    assert table["size"].dtype == np.float32 and table["size"].shape == (2, 1)
    assert client.table({"q": ["a", "b"]}, "{q}", chat=False, limit=1)["answer"] == ["a"]
    assert len(client.table({"q": texts[:0]}, "{q}")["answer"]) == 0


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"prompt": "one row"}, r"give \[row\]"), ({"a": [1], "b": []}, "differ in length")],
)
def test_dict_that_is_no_table_is_refused(client, columns, message):
    with pytest.raises(TypeError, match=message):
        client.table(columns)
