import numpy as np
import pytest
import torch
from robust_det.data import load_dataset
from robust_det.metrics.distortion import psnr, ssim
from skimage.metrics import peak_signal_noise_ratio, structural_similarity


def reference_ssim(clean, changed):
    """SSIM of (C, H, W) arrays, with the options by which scikit-image follows Wang et al."""
    options = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    return structural_similarity(np.float64(clean), np.float64(changed), data_range=1, channel_axis=0, **options)


@pytest.mark.parametrize("levels", [0.25, 1, 8, 128])
@pytest.mark.parametrize("channels", [1, 3])
def test_psnr_and_ssim_equal_scikit_images(levels, channels, device):
    clean = load_dataset(limit=1).image(0)[:channels, :90, :131]
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    changed = (clean + noise.sign() * levels / 255).clamp(0, 1)
    change = changed.double() - clean.double()
    wanted_psnr = peak_signal_noise_ratio(clean.numpy(), changed.numpy(), data_range=1)
    assert psnr(float(change.norm()), change.numel()) == pytest.approx(wanted_psnr, abs=1e-5)
    wanted_ssim = reference_ssim(clean.numpy(), changed.numpy())
    assert ssim(clean.to(device), changed.to(device)) == pytest.approx(wanted_ssim, abs=1e-5)


def test_an_image_smaller_than_the_window_has_no_ssim():
    assert ssim(torch.zeros(3, 10, 64), torch.ones(3, 10, 64)) is None
