import pytest

from tests.providers.native.machines import MECHANISMS, use_mechanism, write_files


@pytest.fixture
def project(tmp_path):
    files = {"data.txt": "original", "directory/file.txt": "file", ".env": "secret"}
    return write_files(tmp_path / "project", files)


@pytest.fixture(params=MECHANISMS)
def mechanism(request, monkeypatch, project):
    use_mechanism(request.param, monkeypatch, project)
    return request.param


@pytest.fixture
def namespaces(monkeypatch, project):
    use_mechanism("namespaces", monkeypatch, project)
