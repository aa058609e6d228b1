import pytest

import feint
from feint.class_names import find_class_index

NAMES = ["tabby, tabby cat", "Daisy", "crane", "crane", "sea_lion"]


@pytest.mark.parametrize(
    ("identifier", "expected"), [("DAISY", 1), ("tabby cat", 0), ("sea lion", 4), ("3", 3), (2, 2)]
)
def test_class_is_found_by_name_or_index(identifier, expected):
    assert find_class_index(identifier, NAMES) == expected


@pytest.mark.parametrize(
    ("identifier", "hint"), [("dasy", "daisy"), ("crane", "2 .crane.; 3"), (5, "0 to 4"), (1.5, "index")]
)
def test_unknown_or_ambiguous_class_raises_with_a_hint(identifier, hint):
    with pytest.raises(feint.InputError, match=hint):
        find_class_index(identifier, NAMES)
