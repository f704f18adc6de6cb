"""Twenty networks from their own libraries, with random weights, and a step of each.

They are held out: no model of seer's is trained or tuned on their layers' or steps' times.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

# These libraries ask whether there is a GPU as they load. Through CUDA, that would break forking.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import diffusers
import monai.networks.nets
import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

# Loading these here, before the workers are forked, saves each of them seconds.
_UNET, _VAE = diffusers.UNet2DConditionModel, diffusers.AutoencoderKL
_WAN_VAE = diffusers.AutoencoderKLWan
_WAV2VEC2, _DAC = transformers.Wav2Vec2Model, transformers.DacModel
_HIFIGAN = transformers.SpeechT5HifiGan


def _cross_entropy(logits: Tensor) -> Tensor:
    labels = torch.zeros_like(logits[:, 0], dtype=torch.long)
    return nn.functional.cross_entropy(logits, labels)


def _mean_square(output: Tensor) -> Tensor:
    return output.float().square().mean()


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    input_sizes: tuple[tuple[int, ...], ...]
    loss: Callable[[Tensor], Tensor] | None = _cross_entropy
    """With a loss, the step trains under bf16 autocast with fused AdamW. Without, it infers."""
    dtype: torch.dtype = torch.float32
    """Of the weights and inputs."""
    forward: Callable[..., Any] = lambda model, *inputs: model(*inputs)
    """From the model and its inputs to the output tensor."""
    has_channels_last: bool = True
    """PyTorch has no such layout for 1D convolutions."""


def _timm(name: str, batch: int, side: int = 224) -> tuple[str, Workload]:
    return name, Workload(partial(timm.create_model, name), ((batch, 3, side, side),))


def _sd_vae_decoder() -> nn.Module:
    vae: Any = _VAE(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    decoder: nn.Module = vae.decoder
    return decoder


def _wav2vec2() -> nn.Module:
    model: nn.Module = _WAV2VEC2(transformers.Wav2Vec2Config(layerdrop=0, mask_time_prob=0))
    return model


WORKLOADS = dict(
    [
        _timm("resnet50", 128),
        _timm("regnety_040", 96),
        _timm("nfnet_l0", 96),
        _timm("tf_efficientnet_b3", 48, 300),
        _timm("mobilenetv4_conv_medium", 192),
        _timm("convnext_small", 64),
        _timm("dpn92", 64),
        _timm("fastvit_sa24", 48, 256),
        _timm("vit_base_patch16_224", 64),
    ],
    deeplabv3_resnet50=Workload(
        partial(torchvision.models.segmentation.deeplabv3_resnet50, weights_backbone=None),
        ((8, 3, 513, 513),),
        forward=lambda model, images: model(images)["out"],
    ),
    raft_large=Workload(
        torchvision.models.optical_flow.raft_large,
        ((4, 3, 440, 1024),) * 2,
        loss=None,
        forward=lambda model, first, second: model(first, second)[-1],
    ),
    r2plus1d_18=Workload(torchvision.models.video.r2plus1d_18, ((16, 3, 16, 112, 112),)),
    sd_vae_decode=Workload(_sd_vae_decoder, ((1, 4, 128, 128),), None, torch.bfloat16),
    sd15_unet=Workload(
        partial(_UNET, cross_attention_dim=768),
        ((8, 4, 64, 64), (8, 77, 768)),
        loss=None,
        dtype=torch.float16,
        forward=lambda model, latents, text: model(latents, 500, text).sample,
    ),
    wan_vae_decode=Workload(
        _WAN_VAE,
        ((1, 16, 3, 60, 104),),
        loss=None,
        forward=lambda model, latents: model.decode(latents).sample,
    ),
    segresnet=Workload(
        partial(monai.networks.nets.SegResNet, init_filters=16, in_channels=4, out_channels=3),
        ((2, 4, 128, 128, 128),),
    ),
    mednext=Workload(
        partial(
            monai.networks.nets.MedNeXt,
            init_filters=32,
            kernel_size=3,
            in_channels=1,
            out_channels=4,
        ),
        ((1, 1, 96, 96, 96),),
    ),
    wav2vec2_base=Workload(
        _wav2vec2,
        ((16, 160_000),),
        _mean_square,
        forward=lambda model, audio: model(audio).last_hidden_state,
        has_channels_last=False,
    ),
    dac=Workload(
        lambda: _DAC(transformers.DacConfig()),
        ((8, 1, 16_384),),
        _mean_square,
        forward=lambda model, audio: model.decoder(model.encoder(audio)),
        has_channels_last=False,
    ),
    speecht5_hifigan=Workload(
        lambda: _HIFIGAN(transformers.SpeechT5HifiGanConfig()),
        ((16, 500, 80),),
        loss=None,
        dtype=torch.float16,
        has_channels_last=False,
    ),
)


_NO_LOSS = torch.tensor(torch.nan)


def _channels_last(tensor: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=formats.get(tensor.ndim, torch.preserve_format))


class WorkloadStep:
    """A workload's model, inputs and optimizer on a device. Calling it runs one step."""

    def __init__(
        self,
        workload: Workload,
        device: str,
        channels_last: bool,
        compiled: bool,
        learning_rate: float = 1e-6,
    ) -> None:
        torch.manual_seed(0)
        self._loss, self._device = workload.loss, device
        with torch.device(device):
            self.model = workload.build().to(device, workload.dtype).train(bool(workload.loss))
            self._inputs = [torch.randn(s, dtype=workload.dtype) for s in workload.input_sizes]
        if channels_last:
            self._inputs = list(map(_channels_last, self._inputs))
            for parameter in self.model.parameters():
                parameter.data = _channels_last(parameter.data)
        self._forward = torch.compile(workload.forward) if compiled else workload.forward
        if workload.loss:
            self._optimizer = torch.optim.AdamW(
                self.model.parameters(), lr=learning_rate, fused=True
            )

    def __call__(self) -> Tensor:
        """Return the loss, or a NaN in inference."""
        if not self._loss:
            with torch.no_grad():
                self._forward(self.model, *self._inputs)
            return _NO_LOSS
        self._optimizer.zero_grad()
        with torch.autocast(self._device, torch.bfloat16):
            loss = self._loss(self._forward(self.model, *self._inputs))
        torch.autograd.backward(loss)
        self._optimizer.step()
        return loss.detach()
