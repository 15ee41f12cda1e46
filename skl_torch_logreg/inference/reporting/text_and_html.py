"""Rendering a summary as plain text and as HTML."""

import math
from html import escape
from textwrap import fill

import numpy as np

from ..results.estimates import Estimates, format_term

_MAX_ROWS = 500
_LINE_WIDTH = 88


def render_text(summary: Estimates) -> str:
    table = _format_table(summary)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), remark]).rstrip()
        for name, *cells, remark in table
    ]
    lines.insert(1, "-" * len(lines[0]))
    notes = [fill(note, _LINE_WIDTH, break_on_hyphens=False) for note in _get_notes(summary)]
    parts = [summary.title], lines, _format_statistics(summary), notes
    return "\n\n".join("\n".join(part) for part in parts if part)


def render_html(summary: Estimates) -> str:
    header, *rows = _format_table(summary)
    header_html = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body_html = "".join(
        f'<tr><th style="text-align: left">{escape(name)}</th>'
        + "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        + "</tr>"
        for name, *cells in rows
    )
    paragraphs = [
        "<br>".join(map(escape, _format_statistics(summary))),
        *map(escape, _get_notes(summary)),
    ]
    # The classes keep MathJax from reading a dollar sign in a name as the start of a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(summary.title)}</b></p>'
        f"<table><thead><tr>{header_html}</tr></thead><tbody>{body_html}</tbody></table>"
        f"{''.join(f'<p>{text}</p>' for text in paragraphs)}</div>"
    )


def _format_table(summary: Estimates) -> list[list[str]]:
    """Return the header and the rows. A row has the term, its values and a remark."""
    values = summary._get_table_columns()
    alpha = summary.alpha
    columns = {"coef": (values["coef"], _format_number)}
    if summary.interval_kind == "posterior":
        columns["posterior sd"] = values["std_err"], _format_number
    else:
        columns["std err"] = values["std_err"], _format_number
        statistic_name = "z" if summary._covariance.residual_df == math.inf else "t"
        columns[statistic_name] = values["z"], "{:.2f}".format
        columns["p-value"] = values["p_value"], _format_p_value
    columns[f"{50 * alpha:g}%"] = values["ci_low"], _format_number
    columns[f"{100 - 50 * alpha:g}%"] = values["ci_high"], _format_number
    columns["odds ratio"] = (
        np.where(summary.is_feature, values["odds_ratio"], np.nan),
        _format_number,
    )
    table = [["term", *columns, ""]]
    remarks = summary._get_remarks()
    for row, term in enumerate(summary.terms[:_MAX_ROWS]):
        cells = [
            "" if np.isnan(column[row]) else format_value(column[row])
            for column, format_value in columns.values()
        ]
        table.append([format_term(term), *cells, remarks.get(term, "")])
    return table


def _format_statistics(summary: Estimates) -> list[str]:
    lines = [
        f"Observations: {summary.n_observations:,.10g}   "
        f"Parameters: {round(summary.n_params, 1):,g}"
    ]
    lines += _format_known(
        ("Log-likelihood", summary.log_likelihood, ",.2f"),
        ("Deviance", summary.deviance, ",.2f"),
        ("Null deviance", summary.null_deviance, ",.2f"),
    )
    if not math.isnan(summary.aic):
        lines += _format_known(
            ("AIC", summary.aic, ",.2f"),
            ("BIC", summary.bic, ",.2f"),
            ("McFadden's R-squared", summary.pseudo_r2, ".4f"),
        )
    lines += format_dispersion(summary)
    if summary.cov_type == "quasi":
        f_statistic = summary.lr_statistic / summary.lr_df
        df_suffix = f" and {summary.residual_df:,.0f}"
        lines += _format_test("F test", f_statistic, summary.lr_df, summary.lr_p_value, df_suffix)
    else:
        test = summary.lr_statistic, summary.lr_df, summary.lr_p_value
        lines += _format_test("Likelihood-ratio test", *test)
    if not isinstance(summary._brant_tests, str):
        lines += _format_test("Brant's test of proportional odds", *summary._brant_tests[0][1])
    if summary.concordance is not None:
        concordance = summary.concordance
        lines.append(
            f"Concordant: {concordance.concordant:.1%}   "
            f"Discordant: {concordance.discordant:.1%}   Tied: {concordance.tied:.1%}   "
            f"Somers' D: {concordance.somers_d:.3f}   KS: {summary.ks:.3f}"
        )
    return lines


def _format_known(*statistics: tuple[str, float, str]) -> list[str]:
    """One line of the statistics that are not NaN, or none. Each has a name, value and format."""
    texts = [f"{name}: {value:{spec}}" for name, value, spec in statistics if not math.isnan(value)]
    return ["   ".join(texts)] if texts else []


def _format_test(name: str, value: float, df: float, p_value: float, suffix: str = "") -> list[str]:
    """One line, or none if `p_value` is NaN. `suffix` follows `df`."""
    line = f"{name}: {value:,.2f} on {df:,g}{suffix} df, p-value {_format_p_value(p_value)}"
    return [] if math.isnan(p_value) else [line]


def format_dispersion(summary: Estimates) -> list[str]:
    """The variation beyond that of independent rows: random intercepts, or that of counts."""
    if math.isnan(summary._deviance_df):
        return [
            f"Standard deviation of {name} ({count:,} levels): {std:.4f} ({low:.4f} to {high:.4f})"
            f"   ICC: {icc:.4f}"
            for name, (std, low, high, icc, count) in (summary._deviations or {}).items()
        ]
    line = f"Residual df: {round(summary.residual_df, 1):,.10g}"
    if not math.isnan(summary.dispersion):
        line += f"   Dispersion: {_format_number(summary.dispersion)}"
    return [line]


def _get_notes(summary: Estimates) -> list[str]:
    omitted_count = len(summary.terms) - _MAX_ROWS
    if omitted_count <= 0:
        return summary.notes
    return [f"{omitted_count:,} more terms are not shown. to_frame() has them all.", *summary.notes]


def _format_number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1e5 else f"{value:.3e}"


def _format_p_value(value: float) -> str:
    return "<1e-16" if value < 1e-16 else f"{value:.1e}" if value < 1e-3 else f"{value:.4f}"
