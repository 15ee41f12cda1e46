"""Choosing which factors of each term are reduced, so that the design has full column rank.

A factor spans the intercept if its columns sum to one, as a category's indicators do. The columns
of a term span the same space as the products of each subset of those factors, all reduced, with
the term's other factors. A term contributes the subsets that no earlier term spans.
"""

from collections import defaultdict
from functools import lru_cache

Subterm = list[tuple[str, bool]]  # the factors to multiply, and whether each is reduced

_MAX_INTERACTION_ORDER = 14  # categorical factors in a term without its lower-order terms


@lru_cache(64)  # a hyperparameter search fits the same formula many times
def split_terms(
    terms: tuple[tuple[str, ...], ...], spanning_factors: frozenset[str], has_intercept: bool
) -> list[list[Subterm]]:
    """Return the subterms of each term. A term is a tuple of its factors' expressions."""
    spanned_subsets: set[frozenset[str]] = {frozenset()} if has_intercept else set()
    terms_by_factor: dict[str, list[frozenset[str]]] = defaultdict(list)  # the earlier terms
    subterms_by_term = []
    for term in terms:
        factor_set = frozenset(term)
        categories = [key for key in term if key in spanning_factors]
        for key in reversed(categories):
            if factor_set - {key} not in spanned_subsets:
                _validate_absent_margin(term, key, terms_by_factor)
        for key in term:
            terms_by_factor[key].append(factor_set)
        subsets = _add_subsets(term, categories, spanned_subsets)
        subterms_by_term.append(_merge_subsets(term, categories, subsets))
    return subterms_by_term


def _validate_absent_margin(
    term: tuple[str, ...], category: str, terms_by_factor: dict[str, list[frozenset[str]]]
) -> None:
    """Raise a ValueError if R would wrongly treat `term` without `category` as spanned.

    R reduces `category` whenever an earlier term contains the other factors. In `x:z + x:a` it thus
    omits the slope of x at the reference level of a, so the model depends on that reference.
    """
    margin = [key for key in term if key != category]
    candidates = min((terms_by_factor[key] for key in margin), key=len, default=[])
    if any(earlier_term.issuperset(margin) for earlier_term in candidates):
        raise ValueError(
            f"The term {':'.join(term)} is ambiguous without the term {':'.join(margin)}, because "
            f"R can omit its columns for the reference level of {category}. Add {':'.join(margin)} "
            "to include them, or write the required products with I(...)."
        )


def _add_subsets(
    term: tuple[str, ...], categories: list[str], spanned_subsets: set[frozenset[str]]
) -> list[frozenset[str]]:
    """Add the subsets of `term` that omit only `categories`, and return the new ones.

    The subsets of a spanned subset are spanned too, so the search does not descend into them.
    """
    subsets = []
    stack = [frozenset(term)]
    while stack:
        if (subset := stack.pop()) in spanned_subsets:
            continue
        spanned_subsets.add(subset)
        subsets.append(subset)
        if len(subsets) > 2**_MAX_INTERACTION_ORDER:
            raise ValueError(
                f"The term {':'.join(term)} crosses {len(categories)} categorical factors, but the "
                f"limit is {_MAX_INTERACTION_ORDER}. Combine them into one column of X."
            )
        stack += [subset - {key} for key in categories if key in subset]
    return subsets


def _merge_subsets(
    term: tuple[str, ...], categories: list[str], subsets: list[frozenset[str]]
) -> list[Subterm]:
    """A product P and the product of P with a reduced factor merge into P times the full factor."""
    # The insertion index of each product, by its set of reduced factors and its set of full ones.
    ranks: dict[tuple[frozenset[str], frozenset[str]], int] = {}
    subsets.sort(key=lambda subset: (len(subset), [key not in subset for key in categories]))
    for rank, subset in enumerate(subsets):
        reduced = subset.intersection(categories)
        full = subset - reduced
        while keys := [key for key in reduced if (reduced - {key}, full) in ranks]:
            merged_key = min(keys, key=lambda key: ranks[reduced - {key}, full])
            reduced -= {merged_key}
            del ranks[reduced, full]
            full |= {merged_key}
        ranks[reduced, full] = rank
    return [
        [(key, key in reduced) for key in term if key in reduced or key in full]
        for reduced, full in ranks
    ]
