import pytest

import nopad


@pytest.fixture
def load_bytes(tmp_path):
    def load(data, **options):
        (tmp_path / "weights.bin").write_bytes(data)
        return nopad.io.load(tmp_path / "weights.bin", **options)

    return load
