import pytest

from anabranch import AnabranchError
from anabranch.storage import files
from anabranch.storage.log import Log


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "rows.jsonl"
    files.write_lines(path, [{"a": 1}])
    with pytest.raises(ZeroDivisionError):
        files.write_lines(path, ({"a": 1 / n} for n in (1, 0)))
    assert list(files.read_lines(path)) == [{"a": 1}]
    assert list(tmp_path.iterdir()) == [path]


def test_a_log_goes_on_after_a_torn_line(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text('{"a": 1}\n{"a": 2}')
    assert list(Log(path).recover()) == [{"a": 1}]
    Log(path).append({"a": "é\ud800"})
    assert list(files.read_lines(path)) == [{"a": 1}, {"a": "é\ud800"}]


def test_a_folder_in_use_is_refused(tmp_path):
    with files.locked(tmp_path), pytest.raises(AnabranchError, match="Another process"), files.locked(tmp_path):
        pass
