"""Draw the README's chart from the benchmark's table, on standard input or in a file.

python -m benchmarks.chart docs/performance.md > docs/speed.svg
"""

import fileinput
import html

#: The work and the peer of each row to draw, and what to call it.
HEADLINES = {
    ("Whisper small, encoder, float16", "torch.compile in a graph"): "Whisper small, encoder",
    ("Whisper small, 100 tokens, float16", "tuned PyTorch"): "Whisper small, 100 tokens",
    ("ResNet-50, float16, batch 1", "torch.compile in a graph"): "ResNet-50, batch 1",
    ("BERT-base, float16 1×128", "torch.compile in a graph"): "BERT-base, 1×128",  # noqa: RUF001
    ("Eager x + 1", "eager PyTorch"): "Eager x + 1",
}
WIDTH, LEFT, LONGEST, ROW, TOP = 820, 200, 330, 28, 36


def ratios(lines):
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    found = {(row[0], row[1]): row[4] for row in rows if len(row) == 6}
    return [(name, key[1], float(found[key])) for key, name in HEADLINES.items()]


def svg(bars):
    scale, height = LONGEST / max(ratio for *_, ratio in bars), TOP + ROW * len(bars) + 12
    parts = [
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="{LEFT}" y="20" font-weight="bold">Times as fast as the peer</text>',
    ]
    for n, (name, peer, ratio) in enumerate(bars):
        y, end, colour = TOP + ROW * n, LEFT + scale * ratio, "#2b6cb0" if ratio >= 1 else "#a0aec0"
        label = f"{ratio:.1f}, against {html.escape(peer)}"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{html.escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{end - LEFT:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{max(end, LEFT + scale) + 6:.0f}" y="{y + 14}">{label}</text>',
        ]
    parts.append(f'<path d="M{LEFT + scale:.0f} {TOP - 6}V{height - 12}" stroke="black"/>')
    head = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *parts, "</svg>"])


if __name__ == "__main__":
    with fileinput.input(encoding="utf-8") as lines:
        print(svg(ratios(lines)))
