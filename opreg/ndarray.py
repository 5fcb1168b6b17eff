"""MXNet's long name for `opreg.nd`."""

import sys
from typing import TYPE_CHECKING

from opreg import nd

if TYPE_CHECKING:
    from opreg.nd import *  # noqa: F403

sys.modules[__name__] = nd
# Or importing them by the long name would load them a second time.
sys.modules.update({f"{__name__}.linalg": nd.linalg, f"{__name__}.random": nd.random})
