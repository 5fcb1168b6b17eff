import pytest


@pytest.fixture(params=[False, True], ids=["eager", "hybridized"])
def ready(request):
    """Return a function that initializes a block, and in one of the two runs hybridizes it."""

    def prepare(block, *args, **kwargs):
        block.initialize(*args, **kwargs)
        block.hybridize(request.param)
        return block

    return prepare
