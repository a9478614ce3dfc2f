"""Bar charts as plain SVG."""

from html import escape

WIDTH, MARGIN, LABELS, LONGEST, ROW = 740, 20, 150, 490, 22
# The chart brings its own background, because an image cannot know the colour of the page behind it.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title, text.ours { font-weight: 600 }
.paper { fill: #ffffff } rect.peer { fill: #8c959f } rect.ours { fill: #0969da }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .paper { fill: #0d1117 } rect.peer { fill: #6e7681 } rect.ours { fill: #4493f8 }
}
"""


def bar(name, value, largest, top):
    kind = "ours" if name.startswith("watcher") else "peer"
    left = MARGIN + LABELS
    length = max(1, LONGEST * value / largest)
    number = f"{value:,.{0 if value >= 10 else 1}f}"
    return [
        f'<text class="{kind}" x="{left - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>',
        f'<rect class="{kind}" x="{left}" y="{top + 1}" width="{length:.1f}" height="16" rx="2"/>',
        f'<text class="{kind}" x="{left + length + 6:.1f}" y="{top + 13}">{number}</text>',
    ]


def svg(panels):
    shapes, top = [], MARGIN
    for panel in panels:
        shapes.append(f'<text class="title" x="{MARGIN}" y="{top + 13}">{escape(panel.title)}</text>')
        top += ROW + 4
        for name, value in sorted(panel.values.items(), key=lambda item: item[1]):
            shapes += bar(name, value, max(panel.values.values()), top)
            top += ROW
        top += MARGIN
    size = f'width="{WIDTH}" height="{top}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {top}" role="img">',
            "<title>CPU and memory by reader. Shorter is better.</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="paper" {size} rx="6"/>',
            *shapes,
            "</svg>\n",
        ]
    )
