"""Classes for YAIB's published weights (van de Water et al., ICLR 2024), and their adapters.

The classes are independent of fitlight. Each reads 100 columns and returns two logits at every step. Submodule names
match the published `state_dict` keys.
"""

import lightgbm
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

DYNAMIC_FEATURE_COUNT = 48


class GRUNet(nn.Module):
    def __init__(self, inputs=100, hidden=52, layers=3):
        super().__init__()
        self.rnn = nn.GRU(inputs, hidden, layers, batch_first=True)
        self.logit = nn.Linear(hidden, 2)

    def forward(self, x):
        initial_state = torch.zeros(self.rnn.num_layers, x.size(0), self.rnn.hidden_size).to(x.device)
        out, _ = self.rnn(x, initial_state)
        return self.logit(out)


class TrimPadding(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x[:, :, : -self.size].contiguous()


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs, kernel, dilation):
        super().__init__()
        padding = (kernel - 1) * dilation
        self.conv1, self.conv2 = (
            nn.utils.weight_norm(nn.Conv1d(width, outputs, kernel, padding=padding, dilation=dilation), dim=None)
            for width in (inputs, outputs)
        )
        post_layers = [TrimPadding(padding), nn.ReLU(), nn.Dropout(0.2)]
        self.net = nn.Sequential(self.conv1, *post_layers, self.conv2, *post_layers)
        self.downsample = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x):
        return F.relu(self.net(x) + (x if self.downsample is None else self.downsample(x)))


class TemporalConvNet(nn.Module):
    def __init__(self, inputs=100, width=78, kernel=4):
        super().__init__()
        self.network = nn.Sequential(ResidualBlock(inputs, width, kernel, 1), ResidualBlock(width, width, kernel, 2))
        self.logit = nn.Linear(width, 2)

    def forward(self, x):
        return self.logit(self.network(x.permute(0, 2, 1)).permute(0, 2, 1))


class SelfAttention(nn.Module):
    def __init__(self, width, heads=1):
        super().__init__()
        self.heads = heads
        self.w_keys, self.w_queries, self.w_values = (nn.Linear(width, width * heads, bias=False) for _ in range(3))
        self.unifyheads = nn.Linear(width * heads, width)

    def forward(self, x):
        b, t, e = x.size()
        keys, queries, values = (
            layer(x).view(b, t, self.heads, e).transpose(1, 2).contiguous().view(b * self.heads, t, e)
            for layer in (self.w_keys, self.w_queries, self.w_values)
        )
        attention_logits = torch.bmm(queries, keys.transpose(1, 2)) / e
        future = torch.triu_indices(t, t, offset=1)
        attention_logits[:, future[0], future[1]] = float("-inf")
        out = torch.bmm(F.softmax(attention_logits, dim=2), values).view(b, self.heads, t, e)
        return self.unifyheads(out.transpose(1, 2).contiguous().view(b, t, self.heads * e))


class TransformerBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = SelfAttention(width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.ff = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        x = self.drop(self.norm1(self.attention(x) + x))
        return self.drop(self.norm2(self.ff(x) + x))


class PositionalEncoding(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("pe", torch.zeros(1, 3000, width))

    def forward(self, x):
        return x + self.pe[:, : x.size(1), :]


class Transformer(nn.Module):
    def __init__(self, inputs=100, width=98, depth=3):
        super().__init__()
        self.input_embedding = nn.Linear(inputs, width)
        self.pos_encoder = PositionalEncoding(width)
        self.tblocks = nn.Sequential(*(TransformerBlock(width) for _ in range(depth)))
        self.logit = nn.Linear(width, 2)

    def forward(self, x):
        return self.logit(self.tblocks(self.pos_encoder(self.input_embedding(x))))


class LightGBM(lightgbm.Booster):
    """A local subclass, because `fitlight why` instantiates only classes from the user's directory."""


def call_network(net, x, measured):
    """Return the logit for the columns that YAIB uses: values, missingness indicators and static features."""
    logits = net(
        torch.cat(
            [x[..., :DYNAMIC_FEATURE_COUNT], ~measured[..., :DYNAMIC_FEATURE_COUNT], x[..., DYNAMIC_FEATURE_COUNT:]], -1
        )
    )
    return logits[..., 1] - logits[..., 0]


def call_trees(booster, x, measured):
    return booster.predict(
        np.hstack(
            [
                x[:, -1, :DYNAMIC_FEATURE_COUNT],
                ~measured[:, -1, :DYNAMIC_FEATURE_COUNT],
                x[:, -1, DYNAMIC_FEATURE_COUNT:],
            ]
        )
    )
