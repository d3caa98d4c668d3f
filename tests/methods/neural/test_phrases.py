"""--phrases: the file, both routes against plain versions, and which voxels are described."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import train_neural as script
from common import backbones, words
from common.errors import UserError
from common.methods.neural.matrices import read_phrases
from common.methods.neural.model import Phrases
from tests import helpers
from tests.methods.neural import files
from tests.methods.neural.helpers import parse, table

run = functools.partial(helpers.run, "train_neural.py")
SIGLIP = "google/siglip-base-patch16-224"
SENTENCES = ["a dog", "café, at night"]
TEXTS = [f"{text}<b>" for text in ("red", "green", "=blue", "a wall, painted", "black", "pink")]
NOISE = 200  # voxels, after the six that follow a colour


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffa dog\r\n\r\n café, at night \r\na  dog\r\na dog"),
        ("a.csv", 'phrase\na dog\n"café, at night"\n'),
        ("a.tsv", "id\tCaption\n1\ta dog\n2\t\n3\tcafé, at night\n"),
        ("captions.txt", 'image,caption\n1.jpg,a dog\n1.jpg,"café, at night"\n'),
        ("a.jsonl", '{"path": "1.png", "captions": ["a dog", "café, at night"]}'),
    ],
)
def test_forms_of_the_file(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_phrases(str(tmp_path / name)) == SENTENCES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "holds no phrase"),
        ("a.csv", "path,tags\n1.jpg,dog\n", "no column `phrase`"),
        ("a.txt", "1.jpg#0\ta dog\n1.jpg#1\ta pet\n", "no column `phrase`"),
    ],
)
def test_unclear_files_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_phrases(str(tmp_path / name))


def test_sentences_may_name_an_image(tmp_path):
    lines = ["a.png shows a dog", "a cat,b.jpg", "a cup", "café, at night"]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert read_phrases(str(tmp_path / "a.txt")) == lines


def fit(root, name, *flags):
    data = ["--images", root / "images", "--responses", root / "responses.npy"]
    data += ["--row_order", "natural", "--regions", root / "regions.txt"]
    run(*data, "--image_size", 32, "--workers", 0, *flags, "--out_dir", root / name)
    return root / name


def interpret(root, model, output, *flags, code=0):
    given = ["--checkpoint", model, "--bank", root / "bank", "--phrases", root / "phrases.txt"]
    return run("--mode=interpret", *given, "--workers", 0, *flags, "--output", output, code=code)


def ranked(output):
    """Each voxel's or region's rows, in their order."""
    found = {}
    for row in table(output / "subj01/top_phrases.csv"):
        assert list(row) == ["voxel", "rank", "phrase", "score"]
        found.setdefault(row["voxel"], []).append((row["phrase"], float(row["score"])))
        assert int(row["rank"]) == len(found[row["voxel"]])
    return found


def assert_ranked_by(rows, cosines):
    best = cosines.topk(5)
    assert [text for text, _ in rows] == [TEXTS[i].replace("=", "'=") for i in best.indices]
    assert [score for _, score in rows] == pytest.approx(best.values.tolist(), abs=2e-4)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The region `mixed` has voxels 0 and 2 and ten of noise, and `idle` has only noise."""
    root = tmp_path_factory.mktemp("phrases")
    files.write_images(root / "images", range(60))
    files.write_images(root / "bank", range(100, 130))
    noise = np.random.default_rng(0).normal(size=(60, NOISE))
    np.save(root / "responses.npy", np.hstack([files.responses(range(60)), noise]))
    labels = ["mixed", "0", "mixed", *"000", *["mixed"] * 10, *["idle"] * 5, *"0" * (NOISE - 15)]
    (root / "regions.txt").write_text("\n".join(labels))
    (root / "phrases.txt").write_text("\n".join(TEXTS))
    for kind in ("clip", "siglip"):
        helpers.tiny_image_text(root / kind, kind)
    return root


@pytest.fixture(scope="module")
def blend(root):
    return fit(root, "blend", "--backbone", root / "clip")


@pytest.mark.slow
def test_the_read_out_of_significant_voxels_meets_the_phrases(root, blend, tmp_path):
    said = interpret(root, blend, tmp_path, "--voxels", 0, 6).text
    assert "each voxel's read-out" in said
    found = ranked(tmp_path)
    assert {*"012345", "region mixed"} <= found.keys() and "region idle" not in found
    assert len(found) <= 7 + 1  # of the noise, one may pass

    # A run without the layers has the same read-out of the embedding, and the same q.
    plain = fit(root, "plain", "--backbone", root / "clip", "--layers", "none")
    stored = helpers.newest(blend)["about"]["subjects"]["subj01"]["embedding"]["q"]
    q = np.load(plain / "scores/subj01/voxels.npz")["q"]
    np.testing.assert_allclose(stored, q, atol=0.01, rtol=0.05)
    weight = script.load(plain).model.read_out("subj01")[0]
    cosines = F.normalize(weight) @ words.ImageText(str(root / "clip"), "").texts(TEXTS).T
    assert_ranked_by(found["3"], cosines[3])
    assert_ranked_by(found["region mixed"], cosines[[0, 2]].mean(0))

    page = (tmp_path / "report.html").read_text()
    assert page.count("no phrases") == 2
    assert page.count("&lt;b&gt;") == 6 and "<b>" not in page


@pytest.mark.slow
def test_a_text_model_describes_the_top_images_of_any_backbone(root, tmp_path):
    flags = ["--backbone", "test_resnet", "--pretrained", 0, "--blend", 0, "--val_share", 0.3]
    model = fit(root, "layers", *flags)
    said = interpret(root, model, tmp_path, code=2).text
    assert "without --text_model: test_resnet is no CLIP" in said and "cached" not in said
    flags = ["--text_model", root / "siglip", "--top", 4]
    assert "top 4 images" in interpret(root, model, tmp_path, *flags).text

    reader = words.ImageText(str(root / "siglip"), "")
    paths = [str(path) for path in (root / "bank").iterdir()]
    pixels = np.stack([Image.open(path).resize((32, 32)) for path in paths])
    bank = reader.images(torch.from_numpy(pixels).permute(0, 3, 1, 2))
    rows = table(tmp_path / "subj01/top_images.csv")
    top = [paths.index(row["image"]) for row in rows if row["target"] == "voxel 1"]
    contrast = F.normalize(bank[top].mean(0) - bank.mean(0), dim=0)
    assert_ranked_by(ranked(tmp_path)["1"], reader.texts(TEXTS) @ contrast)
    assert interpret(root, model, tmp_path, *flags).text.count("30 of 30 rows are cached") == 2

    flags = ["--checkpoint", model, "--bank", root / "bank", "--workers", 0, "--output", tmp_path]
    run("--mode=interpret", *flags)
    assert not ranked(tmp_path)  # the earlier call's phrases are gone


@pytest.mark.slow
def test_an_export_is_described_unless_it_lacks_q(root, blend, tmp_path):
    run("--mode=export", "--checkpoint", blend, "--output", tmp_path)
    interpret(root, tmp_path / "subj01.chkpt", tmp_path / "words", "--text_model", root / "clip")
    assert {*"012345"} <= ranked(tmp_path / "words").keys()

    saved = torch.load(tmp_path / "subj01.chkpt")
    del saved["subjects"]["subj01"]["q"]
    torch.save(saved, tmp_path / "older.chkpt")
    assert "each voxel's q" in interpret(root, tmp_path / "older.chkpt", tmp_path, code=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_only_the_models_own_embedding_meets_the_phrases(root, kind):
    backbone = ["--backbone", root / kind, "--image_size", 32, "--layers", "none"]

    def meets(*flags, tower=None):
        args = parse(*backbone, *flags)
        args.phrases = str(root / "phrases.txt")
        return Phrases(tower or script.towers.Tower(args), args).meets_read_out

    assert meets() and not meets("--layers", 0)
    assert kind == "clip" or not meets("--image_size", 16)
    other = script.towers.Tower(parse(*backbone))
    for parameter in other.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    assert not meets(tower=other)


@pytest.mark.slow
def test_bad_flags_are_refused(root, blend, tmp_path):
    flags = ["--text_model", root / "clip"]
    given = ["--mode=interpret", "--checkpoint", blend, "--bank", root, "--output", tmp_path]
    assert "--text_model needs --phrases" in run(*given, *flags, code=2).stderr
    assert "than --top" in interpret(root, blend, tmp_path, *flags, "--top", 30, code=2).stderr


@pytest.mark.slow
def test_siglip_names_the_colours_that_voxels_prefer(blend, tmp_path):
    try:
        backbones.model_path(SIGLIP, "--text_model")
    except UserError:
        pytest.skip(f"needs {SIGLIP} from Hugging Face")
    (tmp_path / "bank").mkdir()
    for name in ("red", "green", "blue", "grey"):
        Image.new("RGB", (32, 32), name).save(tmp_path / f"bank/{name}.png")
    (tmp_path / "phrases.txt").write_text("an image\nred\ngreen\nblue\n")
    interpret(tmp_path, blend, tmp_path / "words", "--text_model", SIGLIP, "--top", 1)
    found = ranked(tmp_path / "words")
    assert [found[voxel][0][0] for voxel in "024"] == ["red", "green", "blue"]
