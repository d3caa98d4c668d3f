"""What researchers do to a copy of a script: add flags, state, helper files and optimisers."""

import shutil
import sys

import pytest
import torch
from torch import nn

from common.cli import Parser
from common.errors import UserError
from common.launch import launch
from common.loader import TrainLoader
from common.run import Run
from tests import toy
from tests.helpers import ROOT, assert_same_run, newest, on_ranks, run

TOY = (ROOT / "tests/toy.py").read_text()


def edited_toy(folder, *edits):
    source = TOY
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    (folder / "idea.py").write_text(source)
    return folder / "idea.py"


# -------------------------------------------------------------------------------------------- flags


def parse(words):
    parser = Parser("", "idea", {"tiny": {}}, data_flags=[])
    add = parser.group("idea")
    add("--my-rate", 0.5, "a number", type=float)
    add("--my-switch", False, "a switch", action="store_true")
    add("--no-bias", True, "an inverted switch", action="store_false", dest="bias")
    add("--extra", None, "may be repeated", action="append")
    parser.add_argument("--plain-switch", action="store_true")
    parser.add_argument("--loud", action="count", default=0)
    assert "--my-switch" in parser.format_help()
    args = parser.resolve(words)
    return args.my_rate, args.my_switch, args.bias, args.extra, args.plain_switch, args.loud


@pytest.mark.parametrize("mark", "-_")
def test_flags_work_however_argparse_lets_one_add_them(mark):
    assert parse([]) == (0.5, False, True, None, False, 0)
    words = "--my.rate 2 --my.switch --no.bias --extra a --extra b --plain.switch --loud --loud"
    assert parse(words.replace(".", mark).split()) == (2, True, False, ["a", "b"], True, 2)


def test_those_flags_work_in_a_config(tmp_path):
    config = tmp_path / "idea.yaml"
    config.write_text(
        "my-rate: 2\nmy_switch: true\nno-bias: yes\nextra: [a, b]\nplain_switch: on\nloud: 2"
    )
    assert parse(["--config", str(config)]) == (2, True, False, ["a", "b"], True, 2)
    assert parse(["--config", str(config), "--my-switch", "false"])[1] is False
    config.write_text("my_switch: false\nbias: false\nplain-switch: false")
    assert parse(["--config", str(config)]) == (0.5, False, False, None, False, 0)


@pytest.mark.slow
def test_a_run_stores_such_flags_and_its_config_repeats_them(tmp_path):
    added = """
    from pathlib import Path
    add("--my-switch", False, "", action="store_true")
    add("--typed", True, "", type=bool)
    add("--untyped", True, "")
    add("--fast", "slow", "", action="store_const", const="fast")
    add("--notes", None, "", type=Path, required=True)
    parser.ignore("--old-flag", "it is gone")
    add("--dropout\""""
    used = ("def train(args):", "def train(args):\n    assert args.notes.name == 'n.txt'")
    script = edited_toy(tmp_path, ('\n    add("--dropout"', added), used)
    assert "--notes is needed" in run(script, code=2).text
    (tmp_path / "c.yaml").write_text("typed: false\nuntyped: false\nfast: true")
    flags = ["--config", tmp_path / "c.yaml", "--my-switch", "--notes", "n.txt", "--old-flag"]
    run(script, *flags, "--stop_after", 1, "--out_dir", tmp_path / "a")
    run(script, "--resume", tmp_path / "a", "--stop_after", 2)
    run(script, "--config", tmp_path / "a/config.yaml", "--epochs", 1, "--out_dir", tmp_path / "b")
    expected = {
        "my_switch": True,
        "typed": False,
        "untyped": False,
        "fast": "fast",
        "notes": "n.txt",
    }
    assert newest(tmp_path / "b")["args"].items() >= expected.items()


# -------------------------------------------------------------------------------------------- state


def counting_toy(folder, name):
    return edited_toy(
        folder,
        ("    with Run(", '    mine = {"steps": 0}\n    with Run('),
        ("optimizer=optimizer) as", f"optimizer=optimizer, {name}=mine) as"),
        ("run.log(loss=loss)", 'mine["steps"] += 1; print("counted", mine["steps"])'),
    )


@pytest.mark.parametrize("name", ["scaler", "step"])
def test_state_may_have_a_name_that_checkpoints_use(tmp_path, name):
    script = counting_toy(tmp_path, name)
    run(script, "--stop_after", 2, "--out_dir", tmp_path / "run")
    assert "counted 3" in run(script, "--resume", tmp_path / "run", "--stop_after", 3).stdout
    assert (newest(tmp_path / "run")["step"], newest(tmp_path / "run")["format"]) == (3, 1)


def test_a_checkpoint_of_a_copy_with_other_flags_is_refused_by_name(tmp_path):
    flag = ('    add("--dropout"', '    add("--gain", 2.0, "", type=float)\n    add("--dropout"')
    run(edited_toy(tmp_path, flag), "--stop_after", 1, "--out_dir", tmp_path / "run")
    for words in (["--mode", "eval", "--checkpoint"], ["--resume"], ["--out_dir"]):
        with pytest.raises(UserError, match=r"made by idea\.py.*--gain"):
            toy.parse_args([*words, str(tmp_path / "run")])


@pytest.mark.slow
def test_a_teacher_and_a_queue_that_the_script_holds_by_name_are_restored(tmp_path):
    held = """    queue, seen = torch.zeros(()), []
    mine = {"queue": queue, "inner": {"seen": seen}}
    with Run("""
    loop = """        teacher = copy.deepcopy(model).requires_grad_(False).eval()
        others = {"teacher": copy.deepcopy(teacher), "norm": nn.BatchNorm1d(4, affine=False)}
        for batch in run.batches(loader):
            others["norm"](batch["x"].repeat(2, 1))
            queue += others["teacher"](batch["x"]).sum() + others["norm"].running_mean.sum()
            queue += batch["y"].sum()
            seen.append(run.step)
            batch["y"] = teacher(batch["x"])[:, 0] + queue / 100 + len(seen)
"""
    script = edited_toy(
        tmp_path,
        ("    with Run(", held),
        ("optimizer=optimizer) as", "optimizer=optimizer, mine=mine) as"),
        ("        for batch in run.batches(loader):\n", loop),
    )
    run(script, "--out_dir", tmp_path / "whole")
    run(script, "--out_dir", tmp_path / "parts", "--stop_after", 5)
    run(script, "--resume", tmp_path / "parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_state_that_would_not_load_again_is_named(tmp_path):
    state = "optimizer=optimizer, mine={'a': torch.ones(2).numpy()}) as"
    script = edited_toy(tmp_path, ("optimizer=optimizer) as", state))
    said = run(script, "--stop_after", 1).stderr
    assert "will not load: it needs numpy" in said


def test_state_that_cannot_be_saved_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match="cannot save queue"):
        Run(toy.parse_args(["--out_dir", str(tmp_path)]), queue=torch.zeros(3))


# --------------------------------------------------------------------------------------- code/


def files_in(folder):
    paths = [
        path for path in folder.rglob("*.py") if "from_step" not in str(path.relative_to(folder))
    ]
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


@pytest.mark.slow
def test_each_version_of_the_code_is_kept_whole_and_changes_are_named(tmp_path):
    (tmp_path / "parts").mkdir()
    for name in ("helper", "late", "unused", "parts/net", "added"):
        (tmp_path / f"{name}.py").write_text("A = 1\n")
    imports = ("import errno", "import errno, helper, parts.net")
    late = ("    sums = torch", "    import late\n    sums = torch")
    script = edited_toy(tmp_path, imports, late)
    code = tmp_path / "run/code"

    def train_until(step):
        return run(script, "--out_dir", code.parent, "--stop_after", step).stderr

    train_until(6)
    first = files_in(code)
    own = {name for name in first if not name.startswith("common/")}
    assert own == {"idea.py", "helper.py", "late.py", "parts/net.py"}
    assert "changed" not in train_until(7)

    (tmp_path / "late.py").write_text("A = 22\n")
    (tmp_path / "helper.py").write_text("import added\n")
    assert "the code has changed: added.py, helper.py, late.py." in train_until(8)
    assert files_in(code) == first
    edits = {"added.py": "A = 1\n", "helper.py": "import added\n", "late.py": "A = 22\n"}
    assert files_in(code / "from_step_7") == first | edits
    (code / "from_step_7_old2").mkdir()  # the user's own
    assert "changed" not in train_until(9)
    assert not (code / "from_step_8").exists()

    shutil.copy(code / "late.py", tmp_path)  # going back is a change too, also in a new folder
    flags = ["--resume", code.parent, "--out_dir", tmp_path / "branch", "--stop_after", 10]
    assert "the code has changed: late.py." in run(script, *flags).stderr
    assert files_in(tmp_path / "branch/code") == first | edits | {"late.py": "A = 1\n"}


# ------------------------------------------------------------------------------------ loss scaling


def gradients_in_fp16(out_dir):
    """Two optimisers, two passes an update, and a first gradient that overflows in step 1."""
    found = []

    def train(args):
        first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        optimizers = {
            "a": torch.optim.SGD(first.parameters()),
            "b": torch.optim.SGD(second.parameters()),
        }
        with Run(args, first=first, second=second, **optimizers) as run:
            for _ in run.batches(TrainLoader(toy.Points(args), args)):
                run.backward(first.weight.sum() * (1e36 if run.step == 0 else 1), optimizers["a"])
                if run.backward(3 * second.weight.sum(), optimizers["b"]):
                    gradient = second.weight.grad.item()
                    optimizers["b"].zero_grad()  # a second update in one step, as a critic may take
                    assert run.backward(2 * second.weight.sum(), optimizers["b"])
                    found.append((gradient, second.weight.grad.item()))

    flags = "--device cpu --precision fp16 --gradient_accumulation_steps 2 --stop_after 2"
    sys.argv = ["idea.py", *flags.split(), "--out_dir", str(out_dir)]
    with pytest.raises(SystemExit):
        launch(toy.parse_args, train=train)
    return found


@pytest.mark.slow
def test_the_loss_scale_holds_for_all_passes_of_an_update(tmp_path):
    assert on_ranks(gradients_in_fp16, tmp_path, ranks=1) == [[(3, 1), (3, 1)]]
    assert newest(tmp_path)["scaler"]["scale"] == 2**15
