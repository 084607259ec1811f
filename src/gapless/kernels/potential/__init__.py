"""The kernels of a frozen interatomic potential on a CPU, each with its reverse pass.

An atom's features are one row. Each component of each irrep is a run of whole vectors of channels in it, and the
padding holds finite numbers that meet only zero weights. Atoms come in *groups* of one element, since weights may
differ by element. The kernels trust their arguments, which `gapless.potential` builds.
"""
