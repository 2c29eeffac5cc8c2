"""The text of a web page: its title, and what a browser would show."""

import re

from selectolax.lexbor import LexborHTMLParser

_UNSEEN = (
    "script, style, template, noscript, svg, iframe, nav, select, body [hidden], "
    'body [style*="display:none"], body [style*="display: none"]'
)
_BLOCKS = (
    "title, p, div, h1, h2, h3, h4, h5, h6, li, dt, dd, tr, caption, pre, blockquote, hr, section, "
    "article, aside, header, footer, main, figcaption, address, summary, legend, form, center"
)
_PARAGRAPH, _LINE = "\u2029", "\u2028"  # They stand out from the white space that is collapsed.
_SPACES = re.compile(r"[ \t\r\n\f]+")


def text_of_html(page: str | bytes) -> str:
    """Paragraphs and rows have blank lines between them. Bytes are read as the page declares."""
    tree = LexborHTMLParser(page, encoding=True)
    for node in reversed(tree.css(_UNSEEN)):
        node.decompose()
    for node in tree.css("pre"):
        for text in [each for each in node.traverse(include_text=True) if each.is_text_node]:
            text.replace_with((text.text_content or "").replace("\n", _LINE))
    for node in tree.css("br"):
        node.insert_before(_LINE)
    for node in tree.css("td:not(:first-child), th:not(:first-child)"):
        node.insert_before(" | ")
    for node in tree.css(_BLOCKS):
        # A cell's only paragraph stays in its row.
        is_whole_cell = node.parent and node.parent.tag in ("td", "th") and not node.next
        if not (is_whole_cell and node.tag == "p" and not node.prev):
            node.insert_before(_PARAGRAPH)
            node.insert_after(_PARAGRAPH)
    collapsed = _SPACES.sub(" ", tree.root.text() if tree.root else "")
    paragraphs = (
        "\n".join(line.strip() for line in each.split(_LINE)).strip()
        for each in collapsed.split(_PARAGRAPH)
    )
    return "\n\n".join(filter(None, paragraphs))
