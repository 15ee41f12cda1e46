"""Choosing which factors of each term are reduced, so that the design has full column rank.

A factor spans the intercept if its columns sum to one, as a category's indicators do. The columns
of a term span the same space as the products of each subset of those factors, all reduced, with
the term's other factors. A term contributes the subsets that no earlier term spans.
"""

from collections import defaultdict
from collections.abc import Iterator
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
        # A set of the term's spanning factors is a bit mask, with the first factor highest.
        bits = {key: 1 << index for index, key in enumerate(reversed(term))}
        bits = {key: bit for key, bit in bits.items() if key in spanning_factors}
        factor_set = frozenset(term)
        for key in bits:
            if factor_set - {key} not in spanned_subsets:
                _validate_absent_margin(term, key, terms_by_factor)
        for key in term:
            terms_by_factor[key].append(factor_set)
        masks = _add_subsets(term, bits, spanned_subsets)
        subterms_by_term.append(
            [
                [
                    (key, bool(bits.get(key, 0) & reduced_mask))
                    for key in term
                    if key not in bits or bits[key] & (reduced_mask | full_mask)
                ]
                for reduced_mask, full_mask in _merge_subsets(masks)
            ]
        )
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
    term: tuple[str, ...], bits: dict[str, int], spanned_subsets: set[frozenset[str]]
) -> list[int]:
    """Add the term's subsets to `spanned_subsets`, and return the masks of the new ones.

    The subsets of a spanned subset are spanned too, so the search does not descend into them.
    """
    masks = []
    stack = [(frozenset(term), sum(bits.values()))]
    while stack:
        subset, mask = stack.pop()
        if subset in spanned_subsets:
            continue
        spanned_subsets.add(subset)
        masks.append(mask)
        if len(masks) > 2**_MAX_INTERACTION_ORDER:
            raise ValueError(
                f"The term {':'.join(term)} crosses {len(bits)} categorical factors, but the limit "
                f"is {_MAX_INTERACTION_ORDER}. Combine them into one column of X."
            )
        stack += [(subset - {key}, mask ^ bit) for key, bit in bits.items() if mask & bit]
    return masks


def _merge_subsets(masks: list[int]) -> list[tuple[int, int]]:
    """Return pairs of a mask of reduced factors and a mask of full factors.

    A product P and the product of P with a reduced factor merge into P times the full factor.
    """
    ranks: dict[tuple[int, int], int] = {}  # the insertion index of each product
    for rank, reduced_mask in enumerate(sorted(masks, key=lambda mask: (mask.bit_count(), -mask))):
        full_mask = 0
        while candidates := [
            (ranks[reduced_mask ^ bit, full_mask], bit)
            for bit in _iterate_bits(reduced_mask)
            if (reduced_mask ^ bit, full_mask) in ranks
        ]:
            _, bit = min(candidates)
            del ranks[reduced_mask ^ bit, full_mask]
            reduced_mask ^= bit
            full_mask |= bit
        ranks[reduced_mask, full_mask] = rank
    return list(ranks)


def _iterate_bits(mask: int) -> Iterator[int]:
    while mask:
        lowest_bit = mask & -mask
        yield lowest_bit
        mask ^= lowest_bit
