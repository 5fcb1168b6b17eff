"""MXNet's long name for `opreg.sym`."""

import sys
from typing import TYPE_CHECKING

from opreg import sym

if TYPE_CHECKING:
    from opreg.sym import *  # noqa: F403

sys.modules[__name__] = sym
