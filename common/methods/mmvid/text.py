"""Captions as numbers: CLIP's byte-level BPE (arXiv:2103.00020), or a frozen language model."""

import functools
import heapq
import html
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

import ftfy
import numpy as np
import regex
import torch
from torch import Tensor

from common import backbones, distributed, log
from common.data.fingerprints import digest
from common.data.tables import read_lines
from common.errors import UserError, refuse_if, require, some
from common.methods.mmvid.vqgan import below
from common.words import load_tokenizer

PAD = -1  # fills a row of ids. It cannot be 0, which is a "!" inside a word.
NO_CAPTION = "a video"  # every video's caption with --video_only
EMPTY_PROMPT = "null"  # what --caption_dropout teaches, and --guidance steers away from
_Pair = tuple[str, str]
_END = "</w>"
_SPECIALS = ["<|startoftext|>", "<|endoftext|>"]
PACKED = "language_model."  # starts the name of each tensor that `LanguageModel.pack` gives
_WEIGHTS, _FILES = f"{PACKED}weights.", f"{PACKED}files."
_PROBE = "A Café's 2 dogs run."  # shows a tokeniser's rules for case, accents and end tokens
_CLIP_MERGES = 48_894  # its file lists more, which it never uses
_WORD = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_PIECES = regex.compile("|".join([*map(regex.escape, _SPECIALS), _WORD]), regex.IGNORECASE)
# Each byte has a printable symbol. Their order is that of the ids.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MOVED = {byte: 256 + place for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_SYMBOLS = {byte: chr(_MOVED.get(byte, byte)) for byte in [*_PRINTABLE, *_MOVED]}
_ALPHABET = [symbol + end for end in ("", _END) for symbol in _SYMBOLS.values()]


def _pieces(text: str) -> list[str]:
    text = html.unescape(html.unescape(ftfy.fix_text(text)))
    return _PIECES.findall(" ".join(text.split()).lower())


def _spell(piece: str) -> list[str]:
    if piece in _SPECIALS:
        return [piece]
    *first, last = (_SYMBOLS[byte] for byte in piece.encode())
    return [*first, last + _END]


class Tokenizer:
    """`merges` are strings like "t h", in order of rank. No start or end token is added."""

    def __init__(self, merges: Sequence[str]) -> None:
        self.merges = list(merges)
        self._ranks = {tuple(merge.split()): rank for rank, merge in enumerate(merges)}
        self._tokens = _ALPHABET + [merge.replace(" ", "") for merge in merges] + _SPECIALS
        self._ids = {token: number for number, token in enumerate(self._tokens)}
        self._encode_piece = functools.lru_cache(100_000)(self._merged)
        self.size = len(self._tokens)
        self.fingerprint = digest(self.merges)

    def encode(self, text: str) -> list[int]:
        return [number for piece in _pieces(text) for number in self._encode_piece(piece)]

    def row(self, text: str, length: int) -> list[int]:
        return (self.encode(text) + [PAD] * length)[:length]

    def _merged(self, piece: str) -> list[int]:
        word = _spell(piece)
        while ranked := [pair for pair in pairwise(word) if pair in self._ranks]:
            best = min(ranked, key=self._ranks.__getitem__)
            place = list(pairwise(word)).index(best)
            word[place : place + 2] = ["".join(best)]
        return [self._ids[token] for token in word]


def learn_merges(texts: Iterable[str], limit: int) -> list[str]:
    """Fuse the most frequent pair (of equals, the first in lexical order) up to `limit` times.
    Only its neighbours are counted again, since a piece of Chinese is a whole sentence."""
    frequency = Counter(piece for text in texts for piece in _pieces(text))
    words = {piece: _spell(piece) for piece in frequency}
    counts: Counter[_Pair] = Counter()
    holders = defaultdict(set)  # the pieces that have ever held each pair
    changed = set()

    def tally(piece: str, start: int, stop: int, sign: int) -> None:
        for pair in pairwise(words[piece][max(start, 0) : stop]):
            counts[pair] += sign * frequency[piece]
            holders[pair].add(piece)
            changed.add(pair)

    for piece, word in words.items():
        tally(piece, 0, len(word), 1)
    queue: list[tuple[int, _Pair]] = []  # also holds counts that are out of date
    merges: list[str] = []
    while (queue or changed) and len(merges) < limit:
        while changed:
            pair = changed.pop()
            heapq.heappush(queue, (-counts[pair], pair))
        count, (left, right) = heapq.heappop(queue)
        if count and -count == counts[left, right]:
            merges.append(f"{left} {right}")
            for piece in holders.pop((left, right)):
                for place, token in enumerate(word := words[piece]):  # which shrinks meanwhile
                    if token == left and word[place + 1 : place + 2] == [right]:
                        tally(piece, place - 1, place + 3, -1)
                        word[place : place + 2] = [left + right]
                        tally(piece, place - 1, place + 2, 1)
    return merges


def read_merges(path: str | Path) -> list[str]:
    """CLIP's vocabulary file, plain or gzipped, or the merges.txt of a Hugging Face model."""
    known, merges = set(_ALPHABET), []
    for number, line in enumerate(read_lines(path)[: _CLIP_MERGES + 1]):
        pair = line.split()
        if len(pair) == 2 and known.issuperset(pair):
            merges.append(" ".join(pair))
            known.add("".join(pair))
        elif number:  # the first line may be a header
            raise UserError(f"{path}: expected two known tokens, as in 't h', not {line!r}")
    refuse_if(not merges, f"{path} holds no merges")
    return merges[:_CLIP_MERGES]


def warn_of_long_captions(captions: Sequence[str], text: Any, limit: int) -> None:
    if long := [caption for caption in captions if len(text.encode(caption)) > limit]:
        cut = f"{len(long)} captions are cut to --text_seq_len {limit}"
        log.warn(f"{cut}. A word that training lacked takes several tokens: {some(long, 3)}")


def _load(name: str, packed: Mapping[str, Tensor], transformers: Any) -> tuple[Any, Any]:
    """The tokeniser, and the part of a model that reads text, such as T5's encoder or CLIP's tower.
    They are those that `LanguageModel.pack` has stored, or of a folder or owner/model@revision."""
    source, _, revision = (name, "", "") if os.path.isabs(name) else name.partition("@")
    options = {"revision": revision or "main", "trust_remote_code": False}
    with tempfile.TemporaryDirectory() as folder:
        for file, data in below(_FILES, packed).items():
            Path(folder, os.path.basename(file)).write_bytes(data.numpy().tobytes())
        config = transformers.AutoConfig.from_pretrained(folder if packed else source, **options)
        tokenizer = load_tokenizer(transformers, folder if packed else source, **options)
    kind, tower = transformers.AutoModel, getattr(config, "text_config", config)
    if type(tower) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        kind, config = transformers.AutoModelForTextEncoding, tower
    if packed:
        model = kind.from_config(config, trust_remote_code=False).float()
        model.load_state_dict(below(_WEIGHTS, packed))
    else:
        model = backbones.from_transformers(kind, source, "its encoder", config=config, **options)
    return tokenizer, model


class LanguageModel:
    """A frozen Hugging Face encoder, by its name or folder, or else from the tensors in `packed`.
    It is no Module, so that it stays out of checkpoints."""

    def __init__(self, name: str, packed: Mapping[str, Tensor] | None = None) -> None:
        transformers = require("transformers", "--fixed_language_model")
        try:
            with nullcontext() if packed else distributed.main_first():  # one rank may `load` alone
                self._tokenizer, model = _load(name, packed or {}, transformers)
            self.width: int = model.config.hidden_size
        except Exception as error:  # transformers raises many kinds, with no common base
            raise UserError(f"--fixed_language_model: cannot load {name}: {error}") from error
        self._model = model.float().requires_grad_(False).eval().to(distributed.device())

    def check(self, length: int) -> None:
        """Read the longest possible caption once."""
        limit = self._tokenizer.model_max_length
        refuse_if(length > limit, f"--text_seq_len: the language model reads at most {limit}")
        try:
            self.embed(torch.tensor([self.row("a " * length, length)], device=self._model.device))
        except Exception as error:  # each kind of model fails in its own way
            problem = f"--fixed_language_model cannot encode {length} tokens (--text_seq_len)"
            raise UserError(f"{problem}: {error}") from error

    @functools.cached_property
    def fingerprint(self) -> str:
        """Without the pooler, which is unused here, and random if the model's file lacks it."""
        used = [x for name, x in self._model.named_parameters() if not name.startswith("pooler.")]
        weights = sorted(digest([tensor.cpu().numpy()]) for tensor in used)
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        return digest([weights, vocabulary, self.encode(_PROBE)])

    def pack(self) -> dict[str, Tensor]:
        """The weights, and the bytes of the files that hold the tokeniser and the sizes."""
        packed = {_WEIGHTS + name: x.cpu() for name, x in self._model.state_dict().items()}
        with tempfile.TemporaryDirectory() as folder:
            self._tokenizer.save_pretrained(folder)
            self._model.config.save_pretrained(folder)
            for file in filter(Path.is_file, sorted(Path(folder).iterdir())):
                packed[_FILES + file.name] = torch.from_numpy(np.fromfile(file, np.uint8))
        return packed

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, verbose=False)["input_ids"]

    def row(self, text: str, length: int) -> list[int]:
        """Cut by the model's own tokeniser, which keeps its end token."""
        ids = self._tokenizer(text, truncation=True, max_length=length)["input_ids"]
        return ids + [PAD] * (length - len(ids))

    def embed(self, ids: Tensor) -> Tensor:
        """Padded ids [B, length] -> the mean of the last hidden states [B, width]"""
        mask = ids != PAD
        ids = ids.masked_fill(~mask, self._tokenizer.pad_token_id or 0)
        if self._model.device != ids.device:  # a program has moved the transformer
            self._model.to(ids.device)
        states = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
