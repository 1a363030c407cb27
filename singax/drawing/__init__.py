"""``singax draw``: a net's graph as SVG or JSON."""
