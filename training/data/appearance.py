"""Photometric augmentation of (B, channels, h, w) images in 0..1."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from crossband.training.config import TrainingConfig
from crossband.training.data.sampling import RandomSampler, make_pixel_grid

BLUR_RADIUS = 5  # pixels
JPEG_BLOCK = 8  # pixels a side


def compute_luminance(bgr: Tensor) -> Tensor:
    return 0.114 * bgr[:, :1] + 0.587 * bgr[:, 1:2] + 0.299 * bgr[:, 2:3]


def augment_visible(bgr: Tensor, sampler: RandomSampler) -> Tensor:
    """One channel, with a random spectral response, blur and exposure."""
    weights = sampler.sample_uniform(0.1, 1, (3, 1, 1))
    mixed = (bgr[:, :3] * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    defocus = sampler.sample_bernoulli(0.2) * sampler.sample_uniform(0, 1.3)
    return _augment_exposure(
        blur_images(mixed, sampler.sample_uniform(0.2, 0.7) + defocus), sampler
    )


def augment_thermal(pairs: Tensor, config: TrainingConfig, sampler: RandomSampler) -> Tensor:
    """The thermal channel, or one synthesized from the colors, with random sensor artifacts."""
    synthetic = sampler.sample_bernoulli(config.pseudo_thermal)
    image = torch.where(synthetic, _synthesize_thermal(pairs[:, :3], sampler), pairs[:, 3:])
    # The luminance of a rainbow palette is not monotonic in temperature.
    folded = (image - image.mean((2, 3), keepdim=True)).abs()
    image = torch.where(sampler.sample_bernoulli(0.05), folded, image)
    defocus = (synthetic | sampler.sample_bernoulli(0.3)) * sampler.sample_uniform(0, 1.6)
    sigma = sampler.sample_uniform(0.2, 0.7) + defocus
    image = blur_images(image, sigma)
    sharpening = sampler.sample_bernoulli(0.15) * sampler.sample_uniform(0, 2)
    image = image + sharpening * (image - blur_images(image, 2 + sigma))
    stripe_gain = sampler.sample_bernoulli(0.2) * sampler.sample_uniform(0, 0.1)
    stripes = stripe_gain * sampler.sample_normal(1, 1, image.shape[3]) * _compute_contrast(image)
    image = _augment_exposure((image + stripes).clamp(0, 1), sampler)
    return torch.where(sampler.sample_bernoulli(config.inverted), 1 - image, image)


def degrade_images(images: Tensor, is_degraded: Tensor, sampler: RandomSampler) -> Tensor:
    """Reduce some to a few gray levels under noise and JPEG blocks, as at night."""
    blurred = blur_images(images, sampler.sample_uniform(0.2, 1.5))
    signal = (blurred - blurred.mean((2, 3), keepdim=True)) / _compute_contrast(blurred)
    # A larger crop has more contrast than each of its patches.
    signal = signal * sampler.sample_log_uniform(1.2, 10) * math.sqrt(images.shape[3] / 64)
    noise = blur_images(sampler.sample_normal(*images.shape[1:]), sampler.sample_uniform(0.2, 0.9))
    noise = noise * (sampler.sample_uniform(0.4, 1.6) / _compute_contrast(noise))
    levels = _compress_images(signal + noise, sampler.sample_log_uniform(0.3, 3)).round()
    return torch.where(is_degraded, (0.5 + levels / 255).clamp(0, 1), images)


def sample_noise_image(size: int, sampler: RandomSampler) -> Tensor:
    amplitude = sampler.sample_log_uniform(0.01, 0.5)
    return 0.5 + amplitude * sampler.sample_uniform(-1, 1, (1, size, size))


def add_clutter(image: Tensor, batch_offset: int, sampler: RandomSampler) -> Tensor:
    """Superimpose another sample on some: structure that only one modality shows."""
    other = image.roll(batch_offset, 0)
    weight = sampler.sample_bernoulli(0.2) * sampler.sample_uniform(0, 0.7)
    return image + weight * other * _compute_contrast(image) / _compute_contrast(other)


def add_border(visible: Tensor, thermal: Tensor, sampler: RandomSampler) -> tuple[Tensor, Tensor]:
    """Draw a bar along one edge of some pairs: part of the rig, so it must not match."""
    size = visible.shape[3]
    x, y = make_pixel_grid(size, size, visible.device)[:, None].unbind(-1)
    coordinate = torch.where(sampler.sample_bernoulli(0.6), y, x)
    distance = torch.where(sampler.sample_bernoulli(0.5), coordinate, size - 1 - coordinate)
    width, has_border = sampler.sample_log_uniform(1, 24), sampler.sample_bernoulli(0.25)

    def draw_border(image: Tensor) -> Tensor:
        mask = (width * sampler.sample_uniform(0.5, 1.5) - distance).clamp(0, 1)
        opacity = has_border * sampler.sample_bernoulli(0.9) * sampler.sample_uniform(0.3, 2)
        level = sampler.sample_bernoulli(0.3) * sampler.sample_uniform(0, 1)
        return image.lerp(level, mask * opacity.clamp(max=1))

    return draw_border(visible), draw_border(thermal)


def blur_images(images: Tensor, sigma: Tensor) -> Tensor:
    """Gaussian blur of (B, 1, h, w), each sample with its own (B, 1, 1, 1) sigma."""
    offsets = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1, device=images.device)
    kernel = (-0.5 * (offsets / sigma) ** 2).softmax(-1)
    channels = F.pad(images, [BLUR_RADIUS] * 4, mode="replicate").transpose(0, 1)
    for taps in (kernel, kernel.mT):
        channels = F.conv2d(channels, taps, groups=len(kernel))
    return channels.transpose(0, 1)


def _compress_images(levels: Tensor, step: Tensor) -> Tensor:
    """Quantize each block's cosine transform as JPEG does, by `step` at the lowest frequency."""
    index = torch.arange(JPEG_BLOCK, device=levels.device)
    basis = F.normalize((math.pi / JPEG_BLOCK * index[:, None] * (index + 0.5)).cos(), dim=1)
    # The grid's phase differs between calls, or the two images' block edges would match.
    shift = torch.randint(JPEG_BLOCK, (2, 1), device=levels.device)
    y, x = (torch.arange(levels.shape[3], device=levels.device) + shift) % levels.shape[3]
    basis = torch.block_diag(*[basis] * (levels.shape[3] // JPEG_BLOCK))
    frequency = index.repeat(levels.shape[3] // JPEG_BLOCK)
    step = step * (1 + 0.6 * (frequency[:, None] + frequency))
    rows, columns = basis[:, y], basis[:, x]
    return rows.T @ ((rows @ levels @ columns.T / step).round() * step) @ columns


def _synthesize_thermal(bgr: Tensor, sampler: RandomSampler) -> Tensor:
    """A non-monotonic function of color that varies across the image."""
    size = bgr.shape[3], bgr.shape[2]
    phases = 2 * sampler.sample_smooth_field(2, 2 + size[0] // 64, size)
    waves = []
    for phase in (phases + sampler.sample_uniform(0, 6.3, (2, 1, 1))).split(1, dim=1):
        projection = (bgr * sampler.sample_normal(3, 1, 1)).sum(1, keepdim=True)
        waves.append((projection * sampler.sample_uniform(1, 5) + phase).sin())
    return 0.5 + 0.25 * (waves[0] + waves[1])


def _augment_exposure(image: Tensor, sampler: RandomSampler) -> Tensor:
    """Gamma, correlated noise, reduced dynamic range and 8-bit quantization."""
    image = image.clamp(1e-4, 1) ** sampler.sample_log_uniform(0.6, 1.6)
    noise = blur_images(sampler.sample_normal(*image.shape[1:]), sampler.sample_uniform(0.2, 1.5))
    noise_ratio = sampler.sample_bernoulli(0.6) * sampler.sample_log_uniform(0.01, 0.25)
    image = image + noise * (noise_ratio * _compute_contrast(image) / _compute_contrast(noise))
    gain = torch.where(sampler.sample_bernoulli(0.15), sampler.sample_log_uniform(0.15, 1), 1)
    return (255 * gain * image).round().clamp(0, 255) / 255


def _compute_contrast(image: Tensor) -> Tensor:
    return image[..., ::3, ::3].std((2, 3), keepdim=True) + 1e-3
