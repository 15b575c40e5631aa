"""One colour for each domain, safe for colour-blind readers. `style.css` has the same."""

COLOURS = {
    "clean": "#999999",
    "l1": "#0072b2",
    "l2": "#009e73",
    "linf": "#d55e00",
    "union": "#cc79a7",
}
MARKERS = {"clean": "o", "l1": "s", "l2": "^", "linf": "D"}
