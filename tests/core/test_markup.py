import pytest

from anabranch.core import markup
from anabranch.core.grammar import FormatError
from anabranch.core.markup import Block

BLOCK = "<Parallel><Path>a</Path><Path>b</Path></Parallel>\n<Summary>s</Summary>"


def test_text_goes_to_parts_and_back():
    text = f"first {BLOCK} then {BLOCK}\nFinal Answer: 1"
    parts = markup.parse(text)
    assert parts == ["first ", Block(("a", "b"), "s"), " then ", Block(("a", "b"), "s"), "\nFinal Answer: 1"]
    assert markup.render(parts) == text


def test_whitespace_between_structural_tags_is_normalised_and_the_rest_is_kept():
    teacher = "x\n<Parallel>\n <Path>\na\n</Path>\n\n<Path>b</Path>\r\n</Parallel>  <Summary> s </Summary>\n"
    normal = "x\n<Parallel><Path>\na\n</Path><Path>b</Path></Parallel>\n<Summary> s </Summary>\n"
    assert markup.render(markup.parse(teacher)) == normal


@pytest.mark.parametrize("count", [1, 3, 16])
def test_a_block_keeps_its_own_number_of_paths(count):
    block = Block(tuple(map(str, range(count))), "")
    assert markup.parse(markup.render([block])) == [block]


@pytest.mark.parametrize(
    ("text", "reason", "passes_the_papers_check"),
    [
        (BLOCK.replace("<Path>a", "First, <Path>a"), "prose between", True),
        (BLOCK.replace("\n", " so "), "prose between", True),
        (BLOCK.replace(">a<", f">{BLOCK}<"), "<Parallel> inside a path", True),
        (BLOCK.partition("\n")[0], "where its summary belongs", True),
        ("<Path>a</Path>", "<Path> in the main chain", True),
        ("<Parallel></Parallel><Summary></Summary>", "at the start of a block", True),
        (markup.render([Block(("a",) * 17, "s")]), "more than 16", True),
        (BLOCK.removesuffix("</Summary>"), "ends inside a summary", False),
        ("<Parallel><Path>a</Parallel></Path>", "inside a path", False),
        ("</Path>", "in the main chain", False),
    ],
)
def test_parsing_is_stricter_than_the_stack_check(text, reason, passes_the_papers_check):
    assert markup.passes_stack_check(text) == passes_the_papers_check
    with pytest.raises(FormatError, match=reason):
        markup.parse(text)
