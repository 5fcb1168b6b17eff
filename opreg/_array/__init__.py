"""NDArray's methods and operators. They name ops, so the core leaves them to be added here."""

from opreg import _absent
from opreg._array import operators
from opreg._array.basics import Basics
from opreg._array.methods import Methods
from opreg.core.array import NDArray

for _name, _member in (vars(Methods) | vars(Basics) | operators.methods()).items():
    if callable(_member) or isinstance(_member, property):
        setattr(NDArray, _name, _member)

for _name in _absent.ARRAY_METHODS:
    _member = _absent.Attribute()
    _member.__set_name__(NDArray, _name)  # Python does this only in a class body.
    setattr(NDArray, _name, _member)
