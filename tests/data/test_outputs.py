"""Which files may be replaced."""

import shutil

import pytest

from common.cache import optional_cache
from common.data import outputs
from common.data.files import output_file, write_text
from common.errors import UserError


def test_a_file_is_replaced_only_while_it_holds_what_we_wrote(tmp_path):
    path = tmp_path / "a" / "rows.csv"
    for text in ("first", "second"):
        write_text(output_file(path.parent, "rows.csv"), text)
    moved = shutil.move(path.parent, tmp_path / "b")
    assert output_file(moved, "rows.csv").read_text() == "second"

    shutil.copy(moved / "rows.csv", moved / "backup.csv")
    with pytest.raises(UserError, match=r"backup\.csv exists, and is not from this command"):
        output_file(moved / "backup.csv", "rows.csv")
    (moved / "rows.csv").write_text("second, corrected")
    with pytest.raises(UserError, match=r"rows\.csv exists, .* has been changed"):
        output_file(moved, "rows.csv")


def test_a_file_that_a_script_writes_in_its_own_way_gets_a_receipt_at_the_end(tmp_path):
    output_file(tmp_path, "rows.csv").write_text("rows")
    outputs.add_missing_receipts()
    assert output_file(tmp_path, "rows.csv") == tmp_path / "rows.csv"


def test_links_read_only_files_and_impossible_places_are_refused(tmp_path):
    path = tmp_path / "rows.csv"
    write_text(output_file(path, "rows.csv"), "rows")
    (tmp_path / "link.csv").symlink_to(path)
    (tmp_path / "locked").mkdir(0o555)
    path.chmod(0o444)
    problems = {"link.csv": "a link", "rows.csv": "read-only", "rows.csv/a/b.csv": "cannot write"}
    for name, problem in (problems | {"locked/a.csv": "read-only"}).items():
        with pytest.raises(UserError, match=problem):
            output_file(tmp_path / name, "rows.csv")


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("common.log._warned", {})
    (tmp_path / "file").touch()
    for name in "ab":
        with optional_cache():
            write_text(tmp_path / "file" / name, "")
    assert capsys.readouterr().err.count("warning:") == 1


def test_a_result_that_training_writes_again_stays_ours(tmp_path):
    write_text(output_file(tmp_path, "scores.csv"), "from eval")
    outputs._claimed.clear()
    write_text(tmp_path / "scores.csv", "from training")
    assert output_file(tmp_path, "scores.csv").read_text() == "from training"
