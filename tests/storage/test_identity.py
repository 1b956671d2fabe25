import pytest

from anabranch.storage import files
from anabranch.storage.evaluation_folder import EvaluationFolder
from anabranch.storage.identity import Identity


class Sharded:
    def identity(self):
        return {"weights": "whole"}

    def fingerprint(self):
        raise AssertionError("One rank asked for it alone.")


def test_the_earliest_digest_is_not_computed_for_a_later_folder(tmp_path):
    for _ in range(2):
        EvaluationFolder(tmp_path).claim(Identity.of(Sharded(), prompt={}))
    assert EvaluationFolder(tmp_path).header() == {"model": {"weights": "whole"}, "prompt": {}}


@pytest.mark.parametrize(
    ("finished", "prompt", "kept"), [(True, {}, True), (False, {}, False), (True, {"system": "Be brief."}, False)]
)
def test_a_run_keeps_an_earliest_evaluation_only_if_it_is_finished_and_alike(tmp_path, finished, prompt, kept):
    folder = EvaluationFolder(tmp_path / "base")
    files.write_json(folder.path / "evaluation.json", {"version": 1, "model": "16c92c50914f75e3", "prompt": {}})
    folder.traces.append({"id": "0"})
    if finished:
        files.write_json(folder.path / "results.json", [{"responses": 1}])
    folder.claim(Identity.of(Sharded(), prompt=prompt), replace=True)
    assert (folder.traces.path.exists(), folder.header()["model"]) == (kept, {"weights": "whole"})
