"""The ops that a frozen model runs as kernels or views. Importing a file registers its rules."""

from . import attention, formulas, pools, products, shape, windows
