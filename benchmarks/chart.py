"""The README's chart: one panel of bars for each kind of work, each on a linear scale of its own."""

from html import escape

_LABELS, _PANEL, _BAR, _ROW, _TOP = 140, 236, 164, 26, 44
_STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1f2328}.title,.ours{font-weight:600}.note{font-size:11px;fill:#59636e}"
    "rect{fill:#b6bec8}rect.ours{fill:#d9730d}rect.page{fill:#fff}"
)


def draw(results):
    """`results` maps a panel's title to each peer's seconds. The first peer is Hutch."""
    names = list(next(iter(results.values())))
    width, height = _LABELS + _PANEL * len(results), _TOP + _ROW * len(names) + 30
    parts = [f'<rect class="page" width="{width}" height="{height}" rx="6"/>']

    def text(x, y, words, kind=""):
        parts.append(f'<text x="{x:.0f}" y="{y}" class="{kind}">{escape(words)}</text>')

    for row, name in enumerate(names):
        text(12, _TOP + _ROW * row + 13, name, "" if row else "ours")
    for panel, (title, times) in enumerate(results.items()):
        left = _LABELS + _PANEL * panel
        text(left, 26, title.replace("`", ""), "title")
        for row, name in enumerate(names):
            top, kind, milliseconds = _TOP + _ROW * row, "" if row else "ours", times[name] * 1000
            length = max(1.5, _BAR * times[name] / max(times.values()))
            parts.append(f'<rect class="{kind}" x="{left}" y="{top}" width="{length:.1f}" height="17" rx="2"/>')
            text(left + length + 6, top + 13, f"{milliseconds:.{int(milliseconds < 10)}f} ms", kind)
    note = "Medians of one run; shorter is better. Only Hutch has each result and write on disk before it replies."
    text(12, height - 12, note, "note")
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">'
    return "\n".join([opening, f"<style>{_STYLE}</style>", *parts, "</svg>\n"])
