"""Flags, presets and config files."""

import pytest

import train_tagger
from common import checkpoint, cli, resume
from common.errors import UserError
from tests import toy


def test_precedence_is_preset_then_config_then_command_line(tmp_path):
    config = tmp_path / "flags.yaml"
    config.write_text(
        "\ufeffbatch-size: 3\r\ndropout: 1e-1\r\nbad: [1, 2]\r\nnorm: no\r\nnproc:\r\n"
    )
    args = toy.parse_args(["--config", str(config), "--batch-size=5"])
    assert (args.epochs, args.batch_size, args.dropout, args.bad) == (4, 5, 0.1, [1, 2])
    assert args.demo and args.norm is False
    args = toy.parse_args(["--data", "x"])
    assert (args.preset, args.epochs, args.demo) == ("paper", 10, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--batch 3", "unknown flag --batch; try --batch_size"),
        ("--epochs 0", "--epochs: expected a whole number above 0"),
        ("--dropout nan", "--dropout: expected a number from 0 to 1"),
        ("--norm maybe", "--norm: expected true or false"),
        ("--mode eval", "needs --checkpoint"),
        ("--resume 1", "--out_dir"),
        ("--config missing.yaml", "missing.yaml"),
    ],
)
def test_bad_flags(words, message):
    with pytest.raises(UserError, match=message):
        toy.parse_args(words.split())


@pytest.mark.parametrize(
    "text",
    [
        "epochs: [",
        "- 1",
        "epoch: 3",
        "epochs: many",
        "epochs:",
        pytest.param("[" * 2000, id="nested"),
    ],
)
def test_bad_config_is_named(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=r"bad\.yaml"):
        toy.parse_args(["--config", str(tmp_path / "bad.yaml")])


def test_a_flag_of_another_mode_says_so():
    assert toy.parse_args(["--input", "x"])._flags.notes == [
        "--input has no effect with --mode train"
    ]


def test_a_config_means_what_the_command_line_would(tmp_path):
    (config := tmp_path / "c.yaml").write_text("epochs: 020\ndata: 1.10\nwandb: no\nnorm: off\n")
    args = toy.parse_args(["--config", str(config)])
    assert (args.epochs, args.data, args.wandb, args.norm) == (20, "1.10", "no", False)
    for text, message in (("seed: 1\nseed: 2", "seed twice"), ("data: {a: 1}", "not a section")):
        config.write_text(text)
        with pytest.raises(UserError, match=message):
            toy.parse_args(["--config", str(config)])


@pytest.mark.parametrize("flag", ["wandb", "arb", "sidecars", "tag_separator", "resume"])
def test_false_in_a_config_switches_a_text_flag_off(tmp_path, flag):
    (config := tmp_path / "c.yaml").write_text(f"{flag}: false")
    assert getattr(train_tagger.parse_args(["--config", str(config)]), flag) is None


def test_true_in_a_config_is_no_name(tmp_path):
    (config := tmp_path / "c.yaml").write_text("sidecars: true\nwandb: 'false'\nxformers: true")
    args = train_tagger.parse_args(["--config", str(config)])
    assert (args.sidecars, args.wandb) == ("new", "false")
    refusals = {
        "wandb: true": "--wandb: expected one argument",
        "epochs: false": "--epochs: expected a whole number",
    }
    for text, message in refusals.items():
        config.write_text(text)
        with pytest.raises(UserError, match=f"c.yaml: {message}"):
            train_tagger.parse_args(["--config", str(config)])


def parser_with_modes():
    modes = ["train", "finetune", "eval"]
    parser = cli.Parser("", "idea", {"tiny": {}}, [], modes=modes, train_modes=modes[:2])
    parser.group("model")("--width", 8, "", type=int)
    parser.group("loss", kind="fixed", modes=["train"])("--weight", 1.0, "", type=float)
    parser.alias("--old_width", "--width")
    return parser


def test_a_training_flag_draws_no_note_in_any_training_mode():
    assert parser_with_modes().resolve(["--mode", "finetune", "--weight", "2"])._flags.notes == []


def test_derived_and_inherited_values_yield_to_given_and_stored_ones(tmp_path):
    parent = parser_with_modes().resolve(["--old_width", "16", "--weight", "2"])
    checkpoint.save(path := tmp_path / "a.pt", {"format": 1, "args": resume.stored_args(parent)})
    for words, width in (([], 16), (["--width", "4"], 4)):
        parser = parser_with_modes()
        parser.inherit(args := parser.resolve(words), str(path))
        assert (args.width, args.weight) == (width, 1)
    args = parser_with_modes().resolve(["--mode", "eval", "--checkpoint", str(path)])
    cli.derive(args, {"width": 32})
    assert args.is_stored and args.width == 16
    assert "old_width" not in parser_with_modes().format_help()
