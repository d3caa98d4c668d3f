"""The tagger's backbones: TResNet (arXiv:2003.13630) with FReLU (arXiv:2007.11824), and others."""

from typing import Any

import torch
from torch import Tensor, nn

from common import backbones
from common.errors import UserError, refuse_if

Sizes = list[tuple[int, int]]
_FLAG = "--model_name"
# ML-Danbooru's names, which are not timm's: its `tresnet_l` is timm's `tresnet_v2_l`.
TRESNETS: dict[str, tuple[str, dict[str, Any]]] = {
    "tresnet_tiny": ("tresnet_m", {"layers": [1, 1, 1, 1], "width_factor": 0.25}),
    "tresnet_m": ("tresnet_m", {}),
    "tresnet_d": ("tresnet_v2_l", {"layers": [3, 6, 14, 3]}),
    "tresnet_l": ("tresnet_v2_l", {}),
    "tresnet_xl": ("tresnet_v2_l", {"layers": [3, 8, 34, 5]}),
}


def model_name(text: str) -> str:
    """The type of --model_name. A run folder may bear a TResNet's name."""
    return text if text in TRESNETS else backbones.name_or_path(text)


class FReLU(nn.Module):
    """max(x, BN(depthwise convolution(x))). With `as_relu` it starts as a plain ReLU."""

    def __init__(self, channels: int, as_relu: bool = False) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
        self.bn = nn.BatchNorm2d(channels)
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out")
        nn.init.constant_(self.bn.weight, 0.0 if as_relu else 1.0)

    def forward(self, x: Tensor) -> Tensor:
        funnel = self.bn(self.conv(x))
        if not torch.is_grad_enabled():
            return torch.maximum(x, funnel)
        # The backward pass needs only the mask. That of `maximum` would compare the two again.
        return torch.where(x > funnel, x, funnel)


class Backbone(nn.Module):
    """The model that --model_name names, as images [B, 3, H, W] -> tokens [B, N, width].

    `sizes` are the (width, height) that it will see. `frelu` applies to the TResNets. Any other
    model has a `spec`, from which it is built again without its source, with random weights.
    Without that, `load_backbone` reads it, and takes the `given` options.
    """

    class_token = False  # if so, the model's pooled output comes first

    def __init__(
        self, name: str, sizes: Sizes, pretrained: bool, frelu: bool, spec: Any = None, **given: Any
    ) -> None:
        super().__init__()
        self.net: Any
        self.spec: dict[str, Any] | None = None
        if name in TRESNETS:
            bad = [side for size in sizes for side in size if side % 4 or side <= 16]
            refuse_if(bad, f"--image_size: {name} needs multiples of 4 above 16")
            timm_name, options = TRESNETS[name]
            problem = f"{name} has no weights, unlike tresnet_m and _l: give --pretrained 0"
            refuse_if(pretrained and options, problem)
            options = options | {"num_classes": 0}
            self.net = backbones.create_timm_model(timm_name, pretrained, _FLAG, **options)
            self.width: int = self.net.num_features
            if frelu:
                _use_frelu(self.net, as_relu=pretrained)
            elif name == "tresnet_tiny":
                # At ReLU's kink, rounding can switch a gradient on or off. At the tiny preset's
                # high rate, runs on one process and on two would drift apart in twenty steps.
                for module in list(self.net.modules()):
                    if isinstance(getattr(module, "act", None), nn.LeakyReLU | nn.ReLU):
                        module.act = nn.SiLU()
        else:
            options = {"num_classes": 0, "img_size": sizes[0][0]}
            if len(set(sizes)) > 1:
                options |= {"dynamic_img_size": True, "dynamic_img_pad": True}
            if spec:
                self.spec = spec | {"options": spec["options"] | options}
                self.net = backbones.build_backbone(spec, _FLAG, **options)
            else:
                options |= given
                self.net, self.spec = backbones.load_backbone(name, pretrained, _FLAG, **options)
            self._probe(name, sizes)
        self.statistics = self.spec or self.net.pretrained_cfg  # has its weights' "mean" and "std"

    def forward(self, images: Tensor) -> Tensor:
        if self.class_token:
            features, pooled = backbones.features_and_pooled(self.net, images)
        else:
            features = self.net.forward_features(images)
        if features.ndim == 3:  # a transformer's tokens, after its class token and registers
            tokens = features[:, getattr(self.net, "num_prefix_tokens", 0) :]
        elif getattr(self.net, "output_fmt", "NCHW") == "NHWC":
            tokens = features.flatten(1, 2)  # from [B, h, w, width]
        else:
            tokens = features.flatten(2).transpose(1, 2)  # from [B, width, h, w]
        if not self.class_token:
            return tokens
        fits = pooled.shape[1] == tokens.shape[2]  # MobileNet's is wider
        return torch.cat([(pooled if fits else tokens.mean(1))[:, None], tokens], 1)

    def use_checkpointing(self) -> None:
        try:
            self.net.set_grad_checkpointing()
        except (AssertionError, AttributeError) as error:
            raise UserError("--grad_checkpointing: this --model_name does not offer it") from error

    @torch.enable_grad()
    def _probe(self, name: str, sizes: Sizes) -> None:
        """Try the sizes, learn the width, and freeze what only a classifier or a pooler uses: DDP
        fails on a parameter that gets no gradient."""
        self.eval()
        for width, height in {sizes[0], min(sizes), max(sizes)}:
            try:
                tokens = self(torch.zeros(1, 3, height, width))
            except (AssertionError, RuntimeError, ValueError, AttributeError) as error:
                raise UserError(
                    f"{_FLAG}: {name} gives no features for {width} x {height} images ({error}). "
                    "Change the model, or the images' size."
                ) from error
        self.width = tokens.shape[-1]
        tokens.sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.grad is not None)
            parameter.grad = None
        self.train()


def _use_frelu(net: Any, as_relu: bool) -> None:
    """Replace every activation but those inside squeeze-excitation."""
    for module in list(net.modules()):
        if isinstance(getattr(module, "act", None), nn.LeakyReLU):  # a norm with its activation
            module.act = FReLU(module.num_features, as_relu)
        elif hasattr(module, "downsample"):  # a residual block
            last = module.conv3 if hasattr(module, "conv3") else module.conv2
            module.act = FReLU(last.out_channels, as_relu)
