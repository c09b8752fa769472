"""A MkDocs hook that typesets formulas as MathML, so that the manual needs no script."""

import html
import re

from latex2mathml.converter import convert

_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content: str, **_: object) -> str:
    def typeset(match: re.Match) -> str:
        display = "block" if match[1] == "div" else "inline"
        return f"<{match[1]}>{convert(html.unescape(match[2]), display=display)}</{match[1]}>"

    return _FORMULA.sub(typeset, content)
