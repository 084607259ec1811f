"""Generates text with no padding. It knows no library of models; see docs/architecture.md.

A `decoder` is a captured forward pass in which only attention looks at other tokens, and `tables` holds what it needs
of positions and masks. Each step of the `engine` schedules some sequences' new tokens, runs them on the `cpu` or the
`gpu` against a `cache`, and leaves it to a search (`sampling` or `beams`) to choose the next ones.
"""
