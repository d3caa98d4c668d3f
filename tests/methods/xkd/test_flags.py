"""Flags that are refused or without effect, the recipes, and what --init gives."""

import re
import runpy

import pytest

import train_xkd
from common.errors import UserError
from common.resume import settings
from tests.helpers import ROOT
from tests.methods.xkd.helpers import parse

FINETUNE = ["--mode", "finetune", "--modality"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--crop_size 224", r"video view \(8, 193, 193\)"),
        ("--hop_length 160", "audio view"),
        ("--audio_temporal_ratio 3", "audio view"),
        ("--video_mask_ratio 1", "--video_mask_ratio"),
        ("--audio_mask_ratio 0", "--audio_mask_ratio"),
        ("--encoder 50,2,4", "--encoder"),
        ("--decoder huge", "--decoder"),
        ("--teacher_view local --local_views 0", "--local_views"),
        ("--teacher_view local --audio_local_views 0", "--audio_local_views"),
        ("--local_views 0 --audio_local_views 1 --audio_temporal_ratio 3", "audio view"),
        ("--time_scale 1.5 0.6", "--time_scale"),
        ("--n_fft 32768", "--n_fft"),
        ("--n_fft 1023", "--n_fft must be even"),
        ("--mode finetune", "--modality"),
        ("--modality audio", "--mode finetune"),
        ("--mode finetune --modality video --input_size 20", "--input_size"),
        ("--mode finetune --modality video --fold 1", "--fold needs --label_train"),
        ("--mode finetune --modality video --label_train a.csv", "needs --data_dir"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        parse("--preset", "paper", *flags.split())


def test_the_defaults_are_the_published_recipes(export):
    def recipe(*flags):
        args = parse(*FINETUNE, *flags, "--preset", "paper")
        return args.base_lr, args.layer_decay, args.weight_decay, args.batch_size, args.epochs

    paper = ["--init", export]
    assert recipe("video", *paper) == (5e-4, 0.45, 0.05, 96, 100)
    assert recipe("audio", *paper) == (1e-4, 0.65, 0.005, 64, 100)
    assert recipe("audio", *paper, "--base_lr", 1, "--epochs", 3) == (1, 0.65, 0.005, 64, 3)
    assert recipe("video", *paper, "--freeze_backbone")[::3] == (1e-2, 1024)
    assert recipe("audio", "--encoder", "base_encoder")[1] == 1, "from scratch, layers learn alike"
    args = parse(*FINETUNE, "video", "--preset", "paper")
    assert (args.crop_size, args.input_size, args.mixup, args.test_crops) == (112, 224, 0.6, 3)
    assert args.image_vit == "google/vit-base-patch16-224"
    assert parse(*FINETUNE, "audio", *paper, "--preset", "paper").spec_masks == [9, 19]


def test_video_recipes_accumulate_unless_the_flags_set_the_batch(monkeypatch):
    def batch(*flags, ranks=1):
        monkeypatch.setattr("common.distributed.world_size", lambda: ranks)
        args = parse(*FINETUNE, "video", "--preset", "paper", "--encoder", "48,1,2", *flags)
        train_xkd.settle(args)
        return args.batch_size, args.gradient_accumulation_steps

    assert batch() == (48, 2) and batch("--freeze_backbone") == (64, 16)
    assert [batch(ranks=ranks) for ranks in (3, 4, 32)] == [(48, 2), (48, 2), (96, 1)]
    assert batch("--freeze_backbone", ranks=128) == (128, 8)
    assert batch("--batch_size", 96) == (96, 1)
    assert batch("--gradient_accumulation_steps", 3) == (96, 3)


def test_the_preset_follows_the_number_of_files_unless_the_flags_name_a_model(tmp_path):
    def chosen(words=""):
        args = parse("--data_dir", tmp_path, *words.split())
        return args.preset, args.image_vit, args.probe

    for number in range(4999):
        (tmp_path / f"{number}.mp4").touch()
    tune, dino = "--mode finetune --modality audio", "facebook/dinov2-small"
    assert chosen() == chosen(f"{tune} --encoder 96,2,2") == ("small", None, False)
    assert chosen(tune) == chosen(f"{tune} --freeze_backbone") == ("small", dino, True)
    assert chosen(f"{tune} --freeze_backbone false") == ("small", dino, False)
    assert chosen("--variant MAS") == chosen(f"{tune} --encoder base_encoder")
    assert chosen("--variant MAS")[0] == chosen(f"--image_vit {dino}")[0] == "paper"
    (tmp_path / "last.mp4").touch()
    assert chosen() == ("paper", None, False)


def test_flags_without_effect_are_named():
    given = "--global_p_flip 0 --recon_coeff 1 --freeze_backbone --layer_decay 0.5 --global_vol 0"
    notes = parse(*FINETUNE, "audio", *given.split(), "--label_column=a")._flags.notes
    named = {note.split()[0] for note in notes}
    assert named == {"--global_p_flip", "--recon_coeff", "--layer_decay", "--label_column"}


def test_a_flag_that_a_copy_adds_is_stored_and_never_called_idle_in_fine_tuning(tmp_path):
    """The copy adds one to each group but those for using a model, and one at the very end."""
    text = (ROOT / "train_xkd.py").read_text()
    places = re.findall(r'    add = parser\.group\((?!"what to do").*\n', text)
    places = [*dict.fromkeys(places), "    published.add_spellings(parser)\n"]
    names = [f"local_coeff_{number}" for number in range(len(places))]
    for place, name in zip(places, names, strict=True):
        text = text.replace(place, f'{place}    add("--{name}", 0, "mine", type=int)\n', 1)
    (tmp_path / "my_idea.py").write_text(text)
    parse_args = runpy.run_path(tmp_path / "my_idea.py")["parse_args"]
    assert len(names) > 12
    for modality in ("video", "audio"):
        args = parse_args([*FINETUNE, modality, *(f"--{name}=1" for name in names)])
        assert not args._flags.notes and all(settings(args)[name] == 1 for name in names)


def test_evaluation_and_prediction_name_the_flags_that_they_ignore(export):
    def named(*flags):
        return sorted(
            note.split()[0] for note in parse("--checkpoint", export, *flags)._flags.notes
        )

    flags = ["--shuffle_pairs", "--clips_per_video", 2, "--transcode", "--video_student_temp", 2]
    assert named("--mode=eval", *flags) == ["--clips_per_video", "--shuffle_pairs", "--transcode"]
    assert named("--mode=predict", "--input=x", "--cache_dir=x") == ["--cache_dir"]


def test_init_leaves_the_recipe_of_pretraining_alone(export):
    args = parse("--init", export, "--data_dir", "x")
    assert (args.encoder, args.preset, args.variant) == ("base_encoder", "paper", "XKD")


def test_init_gives_fine_tuning_the_architecture_the_inputs_and_the_preset(export):
    stage = [*FINETUNE, "audio"]
    for source in (export, export / "audio_teacher.safetensors"):
        args = parse(*stage, "--init", source, "--data_dir", "x")
        assert (args.encoder, args.n_mels, args.audio_fps) == ("16,2,2", 16, 8000)
        assert (args.preset, args.batch_size, args.global_p_flip) == ("tiny", 32, 0)
    with pytest.raises(UserError, match="not both"):
        parse(*stage, "--init", export, "--image_vit", "b")
