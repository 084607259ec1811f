"""An inspection as one HTML page. It has no script, and loads nothing."""

import base64
import html
import struct
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np

from .findings import HEADINGS, Findings, Layer, Picture, cells, shown, summary

_MOST_ITEMS, _MOST_PICTURES = 128, 200
_KINDS = {"padding": "#e69f00", "zero weights": "#56b4e9", "zero coefficients": "#cc79a7", "useful": "#1b6f5a"}
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h2 { margin-top: 2.2rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: .87rem; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #8883; }
th:first-child, td:first-child { text-align: left; }
th { white-space: normal; overflow-wrap: normal; vertical-align: bottom; }
tbody tr:first-child { font-weight: 600; }
.bar { display: flex; min-width: 7rem; height: .8rem; }
.key { display: inline-block; width: .8rem; height: .8rem; margin: 0 .3rem 0 .8rem; }
.items { display: grid; grid-template-columns: 1fr 3rem 1fr; gap: 2px .6rem; align-items: center; font-size: .8rem; }
.items > span { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.patterns { display: grid; grid-template-columns: repeat(auto-fill, minmax(12.5rem, 1fr)); gap: 1rem; }
figure { margin: 0; font-size: .8rem; }
img { display: block; max-width: 100%; image-rendering: pixelated; outline: 1px solid #8886; margin-bottom: .3rem; }
"""


def page(found: Findings) -> str:
    heading = "".join(f"<th>{name}</th>" for name in (*HEADINGS, "shares"))
    keys = "".join(f'<span class="key" style="background:{colour}"></span>{name}' for name, colour in _KINDS.items())
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>gapless: {_text(found.name)}</title><style>{_STYLE}</style></head><body><h1>{_text(found.name)}</h1>",
        f"<p>{'<br>'.join(map(_text, summary(found)))}</p>{_bar(_shares(found.total))}<p>{keys}</p>",
        *_batch(found),
        f'<h2>Layers</h2><div class="scroll"><table><thead><tr>{heading}</tr></thead><tbody>',
        *map(_row, [found.total, *found.layers]),
        "</tbody></table></div>",
        *_weights(found._pictures),
        "<h2>What accelerate does</h2><ul>",
        *(f"<li>{_text(line)}</li>" for line in str(found.report).split("\n")),
        "</ul></body></html>\n",
    ]
    return "\n".join(parts)


def _text(text: str) -> str:
    return html.escape(shown(text))


def _shares(layer: Layer) -> list[float]:
    return [*layer[3:6], max(1 - sum(layer[3:6]), 0)]


def _bar(shares: list[float], kinds: Collection[str] = _KINDS) -> str:
    spans = (
        f'<span style="width:{share:.2%};background:{_KINDS[kind]}" title="{kind}: {share:.0%}"></span>'
        for kind, share in zip(kinds, shares, strict=True)
    )
    return f'<div class="bar">{"".join(spans)}</div>'


def _row(layer: Layer) -> str:
    return f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in cells(layer))}<td>{_bar(_shares(layer))}</td></tr>"


def _batch(found: Findings) -> list[str]:
    longest, rows = max(found.lengths, default=0), []
    for n, length in enumerate(found.lengths[:_MOST_ITEMS] if longest else ()):
        label = _text(found._texts[n][:200]) if found._texts else f"item {n}"
        bar = _bar([length / longest, 1 - length / longest], ("useful", "padding"))
        rows.append(f"{bar}<span>{length}</span><span>{label}</span>")
    return [f'<h2>The batch{_cut(found.lengths, _MOST_ITEMS)}</h2><div class="items">', *rows, "</div>"] * bool(rows)


def _weights(pictures: list[Picture]) -> list[str]:
    figures = [
        f'<figure><img alt="the weights that are left" width="{2 * corner.shape[1]}" '
        f'src="data:image/png;base64,{_png(corner)}">'
        f"<figcaption>{_text(name)}<br>{shape[0]} x {shape[1]}, {sparsity:.0%} sparse</figcaption></figure>"
        for name, shape, sparsity, corner in pictures[:_MOST_PICTURES]
    ]
    intro = "<p>The top left corner of each, with a dot for each weight that is left.</p>"
    return [
        f'<h2>Pruned weights{_cut(pictures, _MOST_PICTURES)}</h2>{intro}<div class="patterns">',
        *figures,
        "</div>",
    ] * bool(figures)


def _cut(entries: list[Any], most: int) -> str:
    return f": the first {most} of {len(entries)}" * (len(entries) > most)


def _png(dots: np.ndarray[Any, Any]) -> str:
    """One bit for each pixel, in base64. Each line starts with its filter, 0."""

    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">II5B", dots.shape[1], dots.shape[0], 1, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(np.pad(np.packbits(~dots, axis=1), ((0, 0), (1, 0))).tobytes())
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))).decode()
