"""Which kernels this build of torch can run on this machine."""

import torch


def has_native_bf16(device: torch.device | str) -> bool:
    """Whether the device multiplies in bfloat16. Emulating it is slower than float32."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN's own test also passes on processors where it emulates.
    probe = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and has_onednn() and probe()


def has_onednn() -> bool:
    """Whether oneDNN's fused convolutions exist. Its builds for Arm lack some of them."""
    needed = (
        *("_convolution_pointwise", "_convolution_pointwise_", "_reorder_convolution_weight"),
        "_linear_pointwise",
    )
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and all(hasattr(torch.ops.mkldnn, name) for name in needed)
    )
