"""Networks whose time goes to cuDNN and cuBLAS. Each classifies a batch into ten classes."""

import torch
from torch import Tensor, nn

CLASSES = 10


def convolutional(dimensions: int, widths: tuple[int, ...]) -> nn.Module:
    """A block of convolution, batch normalisation, ReLU and pooling for each width."""
    convolution, norm, pool, average = {
        2: (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AdaptiveAvgPool2d),
        3: (nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d, nn.AdaptiveAvgPool3d),
    }[dimensions]
    layers: list[nn.Module] = []
    for before, after in zip((3, *widths), widths, strict=False):
        layers += [convolution(before, after, 3, padding=1, bias=False), norm(after)]
        layers += [nn.ReLU(), pool(2)]
    return nn.Sequential(*layers, average(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES))


class PatchTransformer(nn.Module):
    """Embeds patches of 4×4 pixels with a convolution, and encodes them."""

    def __init__(self, side: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, width, 4, stride=4)
        self.position = nn.Parameter(0.02 * torch.randn((side // 4) ** 2, width))
        layer = nn.TransformerEncoderLayer(width, heads, 16 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(images).flatten(2).transpose(1, 2) + self.position
        return self.head(self.encoder(patches).mean(1))
