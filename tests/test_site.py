"""The site's generator. `make docs` builds the whole site, and installs what these tests need."""

import pytest

import nopad

pytest.importorskip("sphinx")

from docutils import nodes
from docutils.core import publish_doctree
from sphinx.ext.napoleon import Config, GoogleDocstring

from docs.site.docstrings import to_rst
from docs.site.reference import reference_pages


def _parse(docstring):
    rst = str(GoogleDocstring(to_rst(docstring), Config()))
    return publish_doctree(f"Summary.\n\n{rst}", settings_overrides={"halt_level": 2})


@pytest.mark.parametrize(
    "text",
    [
        "Two `Ragged`s, `a`+`b` and (`)`).",
        "Code that `wraps\naround` a line.",
        "*args, **options, |value|, a \\ and lambda_ are text.",
        "`x * y` and `from_`, `a|b` and `\\data\\`.",
    ],
)
def test_a_docstring_keeps_its_text(text):
    paragraph = _parse(text)[1]
    assert paragraph.astext() == text.replace("`", "")
    assert [code.astext() for code in paragraph.findall(nodes.literal)] == text.split("`")[1::2]


def test_a_colon_in_a_result_makes_no_type():
    (field,) = _parse("Returns:\n    A list: `a[:n]` for\n    each.").findall(nodes.field)
    assert [part.astext() for part in field] == ["returns", "A list: a[:n] for\neach."]


def test_lists_and_doctests_keep_their_shape():
    tree = _parse("Either:\n- one, which\n  wraps\n- two\n\n>>> 2 * abs(x_)\n4")
    assert [item.astext() for item in tree.findall(nodes.list_item)] == ["one, which\nwraps", "two"]
    assert tree[-1].astext() == ">>> 2 * abs(x_)\n4"


def test_the_reference_finds_packages_names_and_results():
    pages = reference_pages()
    assert {"nopad.nn", "nopad.decoding", "nopad.compat.paddle"} <= pages.keys()
    assert [name for name in nopad.__all__ if f":: {name}\n" not in pages["nopad"]] == []
    assert ":: RankTable\n" in pages["nopad"]
