"""Rendering a summary as a LaTeX table."""

import math
from textwrap import wrap

from ..results.estimates import Estimates, format_term
from .number_format import format_odds_ratio, format_to_precision
from .table_rows import iterate_rows_with_references
from .text_and_html import format_dispersion

# In characters, to fit the text width of an article.
_TITLE_WIDTH = 72
_NOTE_WIDTH = 85
_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{character: "{" + character + "}" for character in "[]*`'"},  # these can start commands
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
    }
)


def render_latex(summary: Estimates) -> str:
    columns = summary._get_table_columns()
    remarks = summary._get_remarks()
    level = f"{100 * (1 - summary.alpha):g}\\%"
    header = ["Term", "Coefficient", "SE", "Odds ratio", f"{level} CI", "$p$"]
    if summary.interval_kind == "posterior":  # it has no p-value
        header = [
            "Term",
            "Coefficient",
            "Posterior SD",
            "Odds ratio",
            f"{level} posterior interval",
        ]
    body = []
    for term, group, row in iterate_rows_with_references(summary):
        if row is None:
            cells = ["", "", "1", "reference", ""]
        else:
            values = {name: column[row] for name, column in columns.items()}
            cells = _format_cells(values, group is not None, remarks.get(term, ""))
        body.append([format_term(term).translate(_ESCAPES), *cells])
    column_count = len(header)
    header_line, *body_lines = (
        " & ".join(cells[:column_count]) + r" \\" for cells in (header, *body)
    )
    lines = [rf"\begin{{tabular}}{{l{'r' * (column_count - 1)}}}"]
    lines += _format_paragraph(summary.title, column_count, _TITLE_WIDTH, "")
    lines += [r"\toprule", header_line, r"\midrule", *body_lines, r"\bottomrule"]
    for note in (*format_dispersion(summary), *summary.notes):
        lines += _format_paragraph(note, column_count, _NOTE_WIDTH, r"\footnotesize ")
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"


def _format_paragraph(text: str, column_count: int, line_width: int, style: str) -> list[str]:
    """Escaped rows that span the table. LaTeX does not wrap the text in such a cell."""
    return [
        rf"\multicolumn{{{column_count}}}{{l}}{{{style}{line.translate(_ESCAPES)}}} \\"
        for line in wrap(text, line_width, break_on_hyphens=False)
    ]


def _format_cells(values: dict[str, float], is_feature: bool, remark: str) -> list[str]:
    coef = values["coef"]
    ratio = values["odds_ratio"]
    p_value = values["p_value"]
    if remark:
        if math.isnan(ratio):
            return ["", "", "", remark, ""]
        coef_text = _format_math(*format_to_precision(abs(coef), coef))
        ratio_text = _format_math(*format_to_precision(ratio, ratio))
        return [coef_text, "", ratio_text if is_feature else "", remark, ""]
    limits = values["odds_ratio_low"], values["odds_ratio_high"]
    has_interval = not math.isnan(limits[0])
    texts = format_odds_ratio(ratio, *limits) if has_interval else format_to_precision(ratio, ratio)
    ratio_text, *limit_texts = map(_format_math, texts)
    return [
        *map(_format_math, format_to_precision(values["std_err"], coef, values["std_err"])),
        ratio_text if is_feature else "",
        " to ".join(limit_texts) if is_feature else "",
        "" if math.isnan(p_value) else "$<0.001$" if p_value < 0.001 else f"{p_value:.3f}",
    ]


def _format_math(number: str) -> str:
    mantissa, _, exponent = number.partition("e")
    if exponent:
        return rf"${mantissa} \times 10^{{{int(exponent)}}}$"
    return r"$\infty$" if number == "inf" else f"${number}$" if "-" in number else number
