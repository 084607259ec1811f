"""Products of matrices whose sizes differ between items, in plain torch, one item at a time."""

import torch

Side = torch.Tensor | None  # the offsets of a ragged dim of the matrices, or None for a static one


def matmul(
    a: torch.Tensor, b: torch.Tensor, rows: Side, depth: Side, columns: Side, flip_a: bool, flip_b: bool, flip: bool
) -> torch.Tensor:
    products = [x @ y for x, y in zip(unpack(a, rows, depth, flip_a), unpack(b, depth, columns, flip_b), strict=True)]
    if rows is None and columns is None:
        return torch.stack(products)
    if rows is None or columns is None:
        return torch.cat([(product.mT if rows is None else product).transpose(0, 1) for product in products])
    return torch.cat([(product.mT if flip else product).flatten(1).T for product in products])


def unpack(x: torch.Tensor, rows: Side, columns: Side, flipped: bool) -> list[torch.Tensor]:
    """Each item's `(heads, rows, columns)`."""
    if rows is None:
        return list(x) if columns is None else [item.mT for item in unpack(x, columns, None, False)]
    if columns is None:
        return [item.transpose(0, 1) for item in x.split(rows.diff().tolist())]
    if flipped:
        return [item.mT for item in unpack(x, columns, rows, False)]
    shapes = list(zip(rows.diff().tolist(), columns.diff().tolist(), strict=True))
    items = x.split([height * width for height, width in shapes])
    return [item.T.unflatten(1, shape) for item, shape in zip(items, shapes, strict=True)]
