"""Arrays, ops, the registry, dispatch and autograd. Private: `opreg` exports what is public."""

# NDArray's methods and the modules that implement them need each other; this order resolves.
from opreg.core import array as array
