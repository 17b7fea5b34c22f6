from megarl.config.options import Options
from megarl.config.reader import read_overrides
from megarl.config.section import Section


class Holder(Section):
    name: str
    options: Options


def test_options_are_numbers_and_truth_values_unless_quoted():
    written = "options={think: False, rates: [1e-3, 7], id: '12', word: nan, none: null}"
    holder = read_overrides(Holder, ["name=1", written, "options.late=true"])
    expected = {"think": False, "rates": [0.001, 7], "id": "12", "word": "nan", "none": None, "late": True}
    assert repr(holder.options) == repr(expected)
    assert type(holder.name) is type(holder.options["word"]) is str
