"""From graph to graph: differentiation, lowering and vmap, and the analyses beside them."""
