import pytest

import opreg
from opreg.core import registry
from opreg_cpu_numpy.backend import CpuBackend


class BodiesOnly(CpuBackend):
    """Has no kernel for any composite, as on a device with only the required primitives."""

    name = "bodies_only"
    device_type = "bodies"

    def kernels(self):
        return {}

    def fuser(self, device_id):
        return None

    def exportable(self, buffer):
        return None


@pytest.fixture(scope="module", params=["kernels", "bodies"])
def device(request):
    if request.param == "kernels":
        yield opreg.cpu(1)
        return
    backend = opreg.register(BodiesOnly())
    yield opreg.Context("bodies")
    registry.unregister(backend)
