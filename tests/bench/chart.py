"""Draws the figures of the `turn` measure as an SVG bar chart."""

from tests.bench.peer_runner import PI, PYTHON_PEERS

LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP = 150, 400, 30, 40


def chart(figures):
    peers = sorted((figures[f"{name}_ms"], name) for name in (PI, *PYTHON_PEERS))
    scale, own, server = BAR_WIDTH / peers[-1][0], figures["natter_ms"], figures["nats_server_ms"]
    shapes = [
        '<text x="12" y="24" font-weight="bold">CPU milliseconds a turn, 100 senders (less is better)</text>',
        bar(0, "natter", (own + server) * scale, "#e3b5c2", f"{own:.1f}, and {server:.1f} in nats-server"),
        bar(0, "", own * scale, "#8c1d40", ""),
        *(bar(row, name, ms * scale, "#8d96a0", f"{ms:.1f}") for row, (ms, name) in enumerate(peers, start=1)),
    ]
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + 60}" height="{TOP + ROW_HEIGHT * (len(peers) + 1) + 6}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def bar(row, label, width, colour, value):
    y = TOP + row * ROW_HEIGHT
    return (
        f'<text x="{LABEL_WIDTH - 8}" y="{y + 15}" text-anchor="end">{label}</text>'
        f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width:.1f}" height="20" fill="{colour}"/>'
        f'<text x="{LABEL_WIDTH + width + 6:.1f}" y="{y + 15}">{value}</text>'
    )
