"""Which files may be replaced."""

import errno
import fcntl
import multiprocessing
import shutil

import pytest

from common.cache import optional_cache
from common.data import outputs
from common.data.files import output_file, together, write_atomically, write_text
from common.errors import RunError, UserError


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


def test_a_file_that_appears_during_the_job_is_kept(tmp_path):
    path = output_file(tmp_path, "rows.csv")
    path.write_text("mine")
    with pytest.raises(UserError, match=r"rows\.csv exists, .* It is kept"):
        write_text(path, "rows")
    assert path.read_text() == "mine" and not list(tmp_path.glob(".*.tmp"))


def test_files_are_replaced_together_or_not_at_all(tmp_path):
    def write(text, is_full=False):
        with together():
            write_text(tmp_path / "tags.txt", text)
            with write_atomically(tmp_path / "model") as temporary:
                temporary.write_text(text)
                if is_full:
                    raise OSError(errno.ENOSPC, "No space left on device")

    write("old")
    with pytest.raises(RunError, match="No space"):
        write("new", is_full=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]
    write("new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new", "new"]


def test_a_failure_that_is_caught_leaves_only_the_other_files(tmp_path):
    with together():
        write_text(tmp_path / "result", "whole")
        with pytest.raises(RunError), write_atomically(tmp_path / "cache") as temporary:
            temporary.write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.name for path in tmp_path.iterdir()] == ["result"]


def test_one_job_at_a_time_owns_an_output(tmp_path):
    def other_job(name):
        outputs._locks.clear()
        try:
            output_file(tmp_path / "new" / name, "rows.csv")
        except UserError as error:
            raise SystemExit(2 if "another job is writing" in str(error) else 1) from error
        outputs._new_folders.clear()
        outputs.release()

    def exit_code(name):
        job = multiprocessing.get_context("fork").Process(target=other_job, args=[name])
        job.start()
        job.join()
        return job.exitcode

    output_file(tmp_path / "new", "rows.csv")
    assert [exit_code("rows.csv"), exit_code("other.csv")] == [2, 0]
    outputs.release()
    assert not list(tmp_path.iterdir())


def test_a_lock_that_its_last_holder_removes_meanwhile_is_made_again(tmp_path, monkeypatch):
    path, lockf = tmp_path / ".lock", fcntl.lockf

    def after_the_holder_has_left(file, flags):
        path.unlink()
        monkeypatch.setattr(fcntl, "lockf", lockf)
        lockf(file, flags)

    monkeypatch.setattr(fcntl, "lockf", after_the_holder_has_left)
    assert outputs.lock(path, "--out_dir") and path.exists()
    outputs.release()
    assert not path.exists()
    path.touch()  # the next job's
    outputs.release()  # as after a failure in the last barrier
    assert path.exists()
