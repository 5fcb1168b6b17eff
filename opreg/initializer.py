"""MXNet's long name for `opreg.init`."""

import sys
from typing import TYPE_CHECKING

from opreg import init

if TYPE_CHECKING:
    from opreg.init import *  # noqa: F403

sys.modules[__name__] = init
