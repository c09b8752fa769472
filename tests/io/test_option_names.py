"""A message names an option as its reader would type it: as a flag, or as a Python argument."""

import re

import pytest

from plefka import fit
from plefka._support.options import in_command, naming_flags, option
from plefka.io import read_model, read_table

FLAGS = {"bin_width": "--bin-width", "header": "--header", "missing": "--missing"}


@pytest.mark.parametrize(
    ("arguments", "in_python", "as_flag"),
    [
        (("bin_width",), "bin_width", "--bin-width"),
        (("bin_width", 0.02), "bin_width=0.02", "--bin-width 0.02"),
        (("header", True), "header=True", "--header"),
        (("header", False), "header=False", "--no-header"),
        (("missing", ["8", "9"]), "missing=['8', '9']", "--missing 8 --missing 9"),
        (("mask", None), "mask=None", "mask=None"),  # the command has no such flag
    ],
)
def test_an_option_is_spelled_for_its_reader(arguments, in_python, as_flag):
    with naming_flags(FLAGS):
        assert (option(*arguments), in_command()) == (as_flag, True)
    assert (option(*arguments), in_command()) == (in_python, False)


def fit_ratings(path):
    return fit(read_table(path, categorical=True), ordinal=True)


CODES = "a,b\n1,2\n2,3\n3,98\n4,99\n5,1\n"
CASES = [
    (["fit", "--ordinal"], CODES, "--missing 98 --missing 99", "missing=['98', '99']"),
    (["fit"], ">a\nACGU\n>b\nACGA\n", "plefka contacts", "read_alignment"),
    (["infer"], "0,1\n1,2\n2,3\n", "--no-header", "header=False"),
    (["infer"], "a,b,1\n#a,c,1\nb,c,1\n", "--no-comments", "comments=False"),
]


@pytest.mark.parametrize(("arguments", "text", "as_flag", "in_python"), CASES)
def test_one_fault_names_a_flag_in_a_command_and_an_argument_in_python(
    command, tmp_path, arguments, text, as_flag, in_python
):
    (path := tmp_path / "input.csv").write_text(text)
    done = command(*arguments, path)
    assert (done.code, as_flag in done.err, in_python in done.err) == (2, True, False), done.err
    read = read_model if arguments == ["infer"] else fit_ratings
    with pytest.raises(ValueError, match=re.escape(in_python)) as error:
        read(path)
    assert "--" not in str(error.value).replace(str(path), "")
