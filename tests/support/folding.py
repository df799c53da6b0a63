"""Stand-ins for other libraries' triangle updates, with their names and signatures."""

import torch
from torch import nn

from tests.support.triangle import formula


def _tensors(**parts):
    """Each part is one or more layers, stacked."""
    return {
        f"{name}_{kind}": torch.cat([getattr(layer, kind) for layer in layers])
        for name, layers in parts.items()
        for kind in ("weight", "bias")
        if getattr(layers[0], kind) is not None
    }


class BoltzOutgoing(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm_in, self.norm_out = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.p_in, self.g_in = nn.Linear(dim, 2 * dim, bias=False), nn.Linear(dim, 2 * dim, bias=False)
        self.p_out, self.g_out = nn.Linear(dim, dim, bias=False), nn.Linear(dim, dim, bias=False)

    def forward(self, x, mask, use_kernels=False):
        return formula(x, "outgoing", mask, _tensors(**{name: [part] for name, part in self.named_children()}))


class BoltzIncoming(BoltzOutgoing):
    def forward(self, x, mask, use_kernels=False):
        return formula(x, "incoming", mask, _tensors(**{name: [part] for name, part in self.named_children()}))


class Linear(nn.Linear):
    """OpenFold and Protenix have a subclass of their own."""


class OpenFold(nn.Module):
    inner, bias = ("a", "b"), True

    def __init__(self, c_z, c_hidden, _outgoing=True):
        super().__init__()
        self._outgoing = _outgoing
        self.layer_norm_in, self.layer_norm_out = nn.LayerNorm(c_z), nn.LayerNorm(c_hidden)
        self.linear_g, self.linear_z = Linear(c_z, c_z, self.bias), Linear(c_hidden, c_z, self.bias)
        for name in self.inner:
            for kind in "pg":
                self.add_module(f"linear_{name}_{kind}", Linear(c_z, len(name) * c_hidden, self.bias))

    def update(self, z, mask, add):
        p_in, g_in = ([getattr(self, f"linear_{name}_{kind}") for name in self.inner] for kind in "pg")
        norms = {"norm_in": [self.layer_norm_in], "norm_out": [self.layer_norm_out]}
        weights = _tensors(p_in=p_in, g_in=g_in, p_out=[self.linear_z], g_out=[self.linear_g], **norms)
        update = formula(z, "outgoing" if self._outgoing else "incoming", mask, weights)
        return z.add_(update) if add else update

    def forward(
        self,
        z,
        mask=None,
        inplace_safe=False,
        use_cuequivariance_multiplicative_update=False,
        _add_with_inplace=False,
        _inplace_chunk_size=256,
    ):
        return self.update(z, mask, inplace_safe and _add_with_inplace)


class FusedOpenFold(OpenFold):
    inner = ("ab",)


class Protenix(OpenFold):
    bias = False

    def forward(
        self,
        z,
        mask=None,
        inplace_safe=False,
        _add_with_inplace=False,
        _inplace_chunk_size=256,
        triangle_multiplicative="torch",
    ):
        return self.update(z, mask, inplace_safe and _add_with_inplace)
