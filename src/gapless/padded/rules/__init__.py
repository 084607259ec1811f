"""One file for each family of ops."""

from . import along, attention, index, join, pointwise, products, scores, shape
