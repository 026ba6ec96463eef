"""What the retrieval tests share."""

import pytest

from brain.retrieval import Index


@pytest.fixture
def index():
    with Index() as index:
        yield index


@pytest.fixture
def read(tmp_path):
    """Gives the hits for a query in a new index of one file."""

    def read(name, content, query):
        file = tmp_path / name
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        with Index() as index:
            assert index.add_files(file).unreadable == {}
            return index.search(query, top_k=100)

    return read


@pytest.fixture
def refusal(tmp_path, index):
    """Gives the reason for which a file is not read."""

    def refusal(name, content, **options):
        (tmp_path / name).write_bytes(content)
        (reason,) = index.add_files(tmp_path / name, **options).unreadable.values()
        assert len(index) == 0
        return reason

    return refusal
