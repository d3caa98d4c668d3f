"""Image backbones from timm."""

from typing import Any

from common import distributed
from common.errors import UserError, some

_SIZE_OPTIONS = ("dynamic_img_pad", "dynamic_img_size", "img_size")


def create_timm_model(name: str, pretrained: bool, flag: str, **options: Any) -> Any:
    """`timm.create_model`, with errors that name `flag`. It never falls back to random weights.

    All ranks call this. Options about the image size reach only the models that take them.
    """
    import timm

    if ":" not in name and not timm.is_model(name):
        similar = some(timm.list_models(f"{name[:6]}*"))
        hint = f"Similar names: {similar}" if similar else "See timm.list_models()"
        raise UserError(f"{flag}: timm has no model called {name}. {hint}")
    with distributed.main_first():  # one download, not one a rank
        while True:
            try:
                return timm.create_model(name, pretrained=pretrained, **options)
            except Exception as error:
                refused = [k for k in _SIZE_OPTIONS if f"'{k}'" in str(error)]
                if isinstance(error, TypeError) and refused and refused[0] in options:
                    del options[refused[0]]
                    continue
                # The hub's clients raise many kinds of error, with no common base.
                what = "load the pretrained weights of" if pretrained else "build"
                raise UserError(f"{flag}: cannot {what} {name}: {error}") from error
