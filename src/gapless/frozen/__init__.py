"""Runs a module for inference as a list of kernel launches. It knows no library of models; see docs/architecture.md.

A call goes through `capture`, `rewrite`, `lowering` and its `rules`, `fuse` and `arena` once, which gives a `program`.
Each new set of sizes and masks then gets a `binding`, whose launches come from `emit`.
"""
