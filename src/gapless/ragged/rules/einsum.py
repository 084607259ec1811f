"""`einsum`, as a chain of matrix products."""

import math
import string
from typing import Any

import torch

from ..dispatch import Op, mixes_items, rule
from ..form import STATIC
from ..rearrange import cut_to, without_axes
from ..sizes import Length
from ..tensor import RaggedTensor, stored


@rule(torch.einsum)
def einsum(op: Op, equation: str, *operands: Any) -> Any:
    """Contracts the operands from left to right, each step as a matrix product."""
    tensors = list(operands[0]) if isinstance(operands[0], list | tuple) else list(operands)
    terms, wanted = letters_of(equation, [x.dim() for x in tensors])
    if any(len(set(term)) < len(term) for term in terms):
        return NotImplemented
    batch = {term[x._form.batch_dim] for term, x in zip(terms, tensors, strict=True) if isinstance(x, RaggedTensor)}
    if len(batch) > 1:
        raise mixes_items(op, f"gives the batch dims different letters, {sorted(batch)}")
    tensors, terms = cut_to_lengths(tensors, terms, min(batch))
    result, letters = tensors[0], terms[0]
    for n in range(1, len(tensors)):
        needed = {*batch, *wanted, *"".join(terms[n + 1 :])}
        result, letters = _contract(result, letters, tensors[n], terms[n], needed, batch)
    result, letters = _sum_others(result, letters, set(wanted))
    return result.permute([letters.index(letter) for letter in wanted])


def cut_to_lengths(tensors: list[Any], terms: list[str], batch: str) -> tuple[list[Any], list[str]]:
    """Makes each letter that is ragged in one operand ragged in all that don't broadcast along it."""
    sizes = [dict(zip(term, x.shape, strict=True)) for term, x in zip(terms, tensors, strict=True)]
    ragged = {letter: size for each in sizes for letter, size in each.items() if isinstance(size, Length)}
    tensors, terms = list(tensors), list(terms)
    for n, each in enumerate(sizes):
        lengths = {
            dim: ragged[letter].each
            for dim, (letter, size) in enumerate(each.items())
            if letter in ragged and not isinstance(size, Length) and (size != 1 or ragged[letter] == 1)
        }
        if lengths:
            tensors[n] = cut_to("multiply", tensors[n], lengths, terms[n].find(batch))
            terms[n] = terms[n] if batch in terms[n] else batch + terms[n]
    return tensors, terms


def letters_of(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with ellipses spelled out."""
    left, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=False)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=False)]
    wanted = wanted.replace("...", spare)
    if list(map(len, terms)) != ranks or left.count(",") + 1 != len(ranks) or not set(wanted) <= set("".join(terms)):
        raise ValueError(f"einsum's equation {equation!r} does not fit operands of ranks {ranks}.")
    return terms, wanted


def _sum_others(x: torch.Tensor, letters: str, kept: set[str]) -> tuple[torch.Tensor, str]:
    summed = [dim for dim, letter in enumerate(letters) if letter not in kept]
    return x.sum(summed) if summed else x, "".join(letter for letter in letters if letter in kept)


def _arranged(x: torch.Tensor, letters: str, order: list[str]) -> torch.Tensor:
    """`x` with its dims in this order, and a dim of size 1 for each letter that it lacks."""
    x = x.permute([letters.index(letter) for letter in order if letter in letters])
    return x[tuple(slice(None) if letter in letters else None for letter in order)]


def _contract(a: Any, left: str, b: Any, right: str, needed: set[str], batch: set[str]) -> tuple[torch.Tensor, str]:
    (a, left), (b, right) = (_sum_others(a, left, needed | set(right)), _sum_others(b, right, needed | set(left)))
    letters = list(dict.fromkeys(left + right))
    inner = [letter for letter in letters if letter not in needed]
    if not inner or any(a.size(left.index(letter)) != b.size(right.index(letter)) for letter in inner):
        return _sum_others(_arranged(a, left, letters) * _arranged(b, right, letters), "".join(letters), needed)
    kept = "".join(letter for letter in letters if letter in needed)
    special = [
        [term[d] for d in x._form.dense_order()[: 1 + x._form.layout.axes]] if isinstance(x, RaggedTensor) else []
        for x, term in ((a, left), (b, right))
    ]
    for x, own, other, term in ((a, special[0], b, right), (b, special[1], a, left)):
        if own and not isinstance(other, RaggedTensor) and not set(own) & set(term):  # weights, applied to each token
            row, (mine, theirs) = own[0], (left, right) if x is a else (right, left)
            static, result = ("".join(letter for letter in word if letter not in own) for word in (mine, kept))
            values = torch.einsum(f"{row}{static},{theirs}->{row}{result}", stored(x), other)
            kinds = [x._form.dims[mine.index(letter)] if letter in own else STATIC for letter in kept]
            return without_axes(values, x._form.layout, kinds), kept
    shared = [letter for letter in kept if letter in batch or (letter in left and letter in right)]
    rows, columns = ([letter for letter in term if letter in needed and letter not in shared] for term in (left, right))
    a, b = _arranged(a, left, shared + rows + inner), _arranged(b, right, shared + inner + columns)
    count = len(shared)
    row_sizes, column_sizes = a.shape[count : count + len(rows)], b.shape[count + len(inner) :]
    a = a.reshape((*a.shape[:count], math.prod(row_sizes), math.prod(a.shape[count + len(rows) :])))
    b = b.reshape((*b.shape[:count], math.prod(b.shape[count : count + len(inner)]), math.prod(column_sizes)))
    product = a @ b
    return product.reshape((*product.shape[:count], *row_sizes, *column_sizes)), "".join(shared + rows + columns)
