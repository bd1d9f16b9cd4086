"""Products over 3 x 3 patches by Winograd's F(4 x 4, 3 x 3), with a quarter of the products.

Each 6 x 6 square of the image and each filter is transformed. The 36 elements are then as many
separate matrix products, whose results transform back into 4 x 4 outputs (Lavin and Gray, 2016).
All of it happens block by block in the thread's scratch memory, the filters' part too, so the
weights are held just as for any other product.

The transforms would spread an infinity or a NaN over a square. Where one comes out, the square
is summed again term by term.
"""

from graphdrop.devices.cpu.winograd import forward, gradient

# Each has `image_of`, which says if it suits a product, and `call`.
METHODS = forward, gradient
